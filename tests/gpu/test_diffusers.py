"""What the CPU's tests of diffusers cannot reach: tuning, and a pipeline's own offloading."""

import pytest

import lttune

pytest.importorskip("torch")
import torch
from torch.utils._pytree import tree_map_only

from tests.torch.diffusion import FAMILIES, denoised, denoiser, pipeline_of
from tests.torch.models import error

GROUPS = {"onload_device": torch.device("cuda"), "num_blocks_per_group": 1}
OFFLOADS = {
    "model": lambda pipeline: pipeline.enable_model_cpu_offload(),
    "sequential": lambda pipeline: pipeline.enable_sequential_cpu_offload(),
    "blocks": lambda pipeline: pipeline.enable_group_offload(**GROUPS, offload_type="block_level"),
    "streamed leaves": lambda pipeline: pipeline.enable_group_offload(
        **GROUPS, offload_type="leaf_level", use_stream=True, record_stream=True
    ),
}


def to_gpu(_, *given):
    return tree_map_only(torch.Tensor, torch.Tensor.cuda, given)


@torch.no_grad()
def on_gpu(model):
    with model.register_forward_pre_hook(to_gpu, with_kwargs=True):
        return denoised(model).cpu()


@pytest.mark.parametrize("offload", OFFLOADS)
@pytest.mark.parametrize("family", FAMILIES)
def test_a_loaded_model_gives_the_same_when_offloaded(tmp_path, family, offload):
    lttune.torch.save(lttune.torch.convert(denoiser(family)), tmp_path)
    expected = on_gpu(lttune.torch.load(tmp_path).cuda())
    assert 0 < error(expected, on_gpu(denoiser(family).cuda())) < 0.03
    OFFLOADS[offload](pipeline_of(family, model := lttune.torch.load(tmp_path)))
    for _ in range(3):
        assert torch.equal(on_gpu(model), expected)


@pytest.mark.filterwarnings("ignore:the timings of .* were erratic")  # Tests may share the GPU.
def test_an_offloaded_model_runs_the_rows_that_tune_found(tmp_path):
    OFFLOADS["model"](pipeline_of("flux", model := lttune.torch.convert(denoiser("flux"))))
    lttune.torch.tune(model, tmp_path / "cache.csv", m=[16])
    assert on_gpu(model).isfinite().all()
    assert model.transformer_blocks[0].attn.to_q.explain(16, torch.float32).cached
