"""Converted, fused and loaded models on the GPU. The CPU's tests hold the finer points."""

import copy

import pytest

import lttune
from lttune.core.plan import LtPlan
from tests.cache.samples import write_cache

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
    assert mlp.down_proj.weight.qdata.stride() == (96, 1)
    assert "N=182" in str(mlp.up_proj.explain(3))
    x = torch.randn(3, 64)
    assert torch.equal(mlp.up_proj(x.cuda()).cpu(), on_cpu.model.layers[0].mlp.up_proj(x))
    x = x.cuda()
    assert torch.equal(mlp(x), mlp.down_proj(mlp.act_fn(mlp.gate_proj(x)) * mlp.up_proj(x)))


@pytest.mark.parametrize(
    "family", ["GPT2LMHeadModel", "MambaForCausalLM", "T5ForConditionalGeneration"]
)
def test_a_family_stays_near_its_floats(models, family):
    model = models.tiny(family).cuda()
    expected = models.logits(model)
    assert models.error(models.logits(lttune.torch.convert(model)), expected) < 0.04


@pytest.mark.parametrize("how", ["cpu", "accelerate", "diffusers", "diffusers on a stream"])
def test_offloading_frees_the_gpus_memory(torch, models, how):
    library = pytest.importorskip(how.split()[0] if how != "cpu" else "torch")
    model = lttune.torch.convert(models.tiny(intermediate_size=2**15).cuda(), fuse=True)
    expected, before = models.logits(model), torch.cuda.memory_allocated()
    if how == "cpu":
        model.cpu()
    elif how == "accelerate":
        library.cpu_offload(model, torch.device("cuda"))
    else:
        from diffusers.hooks import apply_group_offloading

        options = {"use_stream": "stream" in how, "record_stream": "stream" in how}
        apply_group_offloading(model, torch.device("cuda"), offload_type="leaf_level", **options)
    assert before - torch.cuda.memory_allocated() > 6 * 64 * 2**15
    model = model.cuda() if how == "cpu" else model
    assert torch.equal(model(torch.arange(3, 27, device="cuda").view(2, 12)).logits, expected)


def test_a_fused_block_runs_in_the_compilers_cuda_graphs(torch, models):
    mlp = lttune.torch.convert(models.tiny().cuda(), fuse=True).model.layers[0].mlp
    compiled = torch.compile(mlp, mode="reduce-overhead", fullgraph=True)
    for x in torch.randn(4, 2, 3, 64, device="cuda"):
        assert models.error(compiled(x), mlp(x)) < 0.01


@pytest.mark.parametrize("tokens", [1, 40, 700])
@pytest.mark.parametrize("rotate", [False, True])
def test_experts_agree_with_the_cpu_and_follow_a_graphs_routing(torch, models, tokens, rotate):
    model = models.tiny("MixtralForCausalLM", intermediate_size=96).bfloat16()
    on_cpu = lttune.torch.convert(model, rotate=rotate).model.layers[0].mlp.experts
    layer, graph = copy.deepcopy(on_cpu).cuda(), torch.cuda.CUDAGraph()
    given = torch.randn(tokens, 64).bfloat16(), torch.zeros(tokens, 2).long(), torch.rand(tokens, 2)
    on_gpu = [each.cuda() for each in given]
    with torch.cuda.graph(graph):
        y = layer(*on_gpu)
    for most in 4, 1, 5:
        on_gpu[1].copy_(given[1].random_(most))
        graph.replay()
        assert torch.equal(y, layer(*on_gpu))
        expected = on_cpu(*given).float()
        assert (y.cpu() - expected).norm() <= 0.002 * expected.norm()


@pytest.mark.parametrize("family", ["LlamaForCausalLM", "Qwen3MoeForCausalLM"])
def test_glue_and_experts_run_and_compile(torch, models, family):
    model = lttune.torch.convert(models.tiny(family), glue=True)
    expected = models.logits(model)
    lttune.torch.warm_up(model.cuda(), [3, 200])
    assert models.error(models.logits(model).cpu(), expected) < 0.01
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert models.error(models.logits(compiled).cpu(), expected) < 0.01


@pytest.mark.parametrize("m", [3, 200])
def test_an_fp8_layer_agrees_with_the_cpu_before_and_after_tuning(gpu, torch, models, tmp_path, m):
    if gpu.arch != 90:
        pytest.skip("needs scales for each row")
    layer = lttune.torch.Int8Linear(
        torch.randn(256, 512).to(torch.float8_e4m3fn), torch.rand(256), torch.randn(256)
    )
    x = torch.randn(m, 512).bfloat16()
    expected = layer(x)
    assert models.error(layer.cuda()(x.cuda()).cpu(), expected) < 0.005
    rows = lttune.torch.tune(layer, tmp_path / "cache.csv", m=[m])
    assert layer.explain(m).cached
    assert models.error(layer(x.cuda()).cpu(), expected) < 0.005
    layer.cache = write_cache(tmp_path / "theirs.csv", [r for r in rows if r.role == "cublaslt"])
    assert isinstance(layer.explain(m).plan, LtPlan)
    assert models.error(layer(x.cuda()).cpu(), expected) < 0.005
