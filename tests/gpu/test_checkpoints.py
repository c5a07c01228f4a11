"""Converted, fused and loaded models on the GPU. The CPU's tests hold the finer points."""

import copy

import pytest

import lttune

SCHEMES = ["dynamic", "asymmetric", "per tensor", "static", "static asymmetric", "rotated"]


@pytest.fixture
def models(torch):
    from tests.torch import models

    with torch.no_grad():
        yield models


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_saved_layer_has_the_cpus_bits_alone_and_the_same_logits_fused(
    torch, models, tmp_path, scheme
):
    on_cpu = models.with_scheme(models.tiny(intermediate_size=96).bfloat16(), scheme)
    lttune.torch.save(on_cpu, tmp_path)
    separate, fused = (lttune.torch.load(tmp_path, fuse=on).cuda() for on in (False, True))
    x = torch.randn(2, 5, 64).bfloat16()
    expected, found = (each.model.layers[0].self_attn.v_proj for each in (on_cpu, fused))
    assert torch.equal(found(x.cuda()).cpu(), expected(x))
    assert torch.equal(models.logits(fused), models.logits(separate))


def test_odd_sizes_stay_padded_and_joined_on_the_way_to_the_gpu(torch, models):
    on_cpu = lttune.torch.convert(models.tiny(intermediate_size=91), fuse=True)
    mlp = copy.deepcopy(on_cpu).cuda().model.layers[0].mlp
    assert mlp.down_proj.weight.stride() == (96, 1)
    assert "N=182" in str(mlp.up_proj.explain(3))
    x = torch.randn(3, 64)
    assert torch.equal(mlp.up_proj(x.cuda()).cpu(), on_cpu.model.layers[0].mlp.up_proj(x))
    x = x.cuda()
    assert torch.equal(mlp(x), mlp.down_proj(mlp.act_fn(mlp.gate_proj(x)) * mlp.up_proj(x)))


@pytest.mark.filterwarnings("ignore:the model reads")
@pytest.mark.parametrize(
    "family", ["GPT2LMHeadModel", "MambaForCausalLM", "T5ForConditionalGeneration"]
)
def test_a_family_stays_near_its_floats(models, family):
    model = models.tiny(family).cuda()
    expected = models.logits(model)
    assert models.error(models.logits(lttune.torch.convert(model)), expected) < 0.04


def test_a_fused_block_runs_in_the_compilers_cuda_graphs(torch, models):
    mlp = lttune.torch.convert(models.tiny().cuda(), fuse=True).model.layers[0].mlp
    compiled = torch.compile(mlp, mode="reduce-overhead", fullgraph=True)
    for x in torch.randn(4, 2, 3, 64, device="cuda"):
        assert models.error(compiled(x), mlp(x)) < 0.01
