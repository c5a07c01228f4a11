"""The plug-in, which takes W8A8 checkpoints without the flag. The layers run on the CPU."""

import itertools

import pytest

pytest.importorskip("vllm")
import torch
from vllm.config import DeviceConfig, VllmConfig, set_current_vllm_config

from lttune.cache.entry import Origin
from lttune.vllm.products import layers_of
from tests.vllm.checkpoints import float_model, save, w8a8
from tests.vllm.layers import error

WIDTHS, K = [32, 8, 8], 100


@pytest.fixture
def layer_of(worker, tmp_path):
    """One of vLLM's joined layers, under the plug-in and a config of this scheme."""
    from vllm.model_executor.layers.linear import MergedColumnParallelLinear

    def make(strategy="channel", is_static=False, is_symmetric=True, k=K):
        worker.load(save(float_model(), tmp_path, "int8", rotate=False), VLLM_PLUGINS="lttune")
        inputs = {"strategy": "tensor" if is_static else "token", "dynamic": not is_static}
        section = w8a8({"strategy": strategy}, inputs | {"symmetric": is_symmetric}, "int")
        config = worker.config.quant_config
        config.target_scheme_map = type(config).from_config(section).target_scheme_map
        with set_current_vllm_config(worker.config):
            layer = MergedColumnParallelLinear(k, WIDTHS, quant_config=config, prefix="joined")
        layer.weight.data.random_(-128, 128)
        layer.weight_scale.data.uniform_(0.01, 0.02)
        layer.bias.data.normal_()
        return layer.requires_grad_(False)

    return make


@pytest.mark.parametrize(
    ("variables", "count"),
    [
        ({}, 0),
        ({"LTTUNE_CACHE": "h100-llama-3.1-8b"}, 8),
        ({"LTTUNE_CACHE": "absent.csv"}, 0),
        ({"VLLM_PLUGINS": "lttune"}, 8),
        ({"VLLM_PLUGINS": "lttune", "capability": (7, 5)}, 0),
    ],
)
def test_when_it_takes_an_int8_checkpoint(worker, tmp_path, variables, count):
    model = worker.load(save(float_model(), tmp_path, "int8", rotate=False), **variables)
    assert len(layers_of(model)) == count


@pytest.mark.parametrize(
    "variables", [{"LTTUNE_CACHE": "h100-llama-3.1-8b"}, {"LTTUNE_CACHE": "on-the-workers.csv"}, {}]
)
def test_ray_hands_our_variables_on(worker, variables):
    from vllm.model_executor.layers.quantization import get_quantization_config
    from vllm.ray.ray_env import get_env_vars_to_copy

    given = variables | {"LTTUNE_SKIP": "", "THEIR_OWN": "1"}
    worker.load_plugins(**given, VLLM_RAY_EXTRA_ENV_VAR_PREFIXES_TO_COPY="THEIR_")
    if not variables:
        get_quantization_config("lttune")()
    assert get_env_vars_to_copy() >= {*given, "LTTUNE_KERNEL_DIR"}


@pytest.mark.parametrize(
    ("strategy", "is_static", "is_symmetric"),
    list(itertools.product(("channel", "tensor"), (False, True), (True, False))),
)
def test_every_scheme_gives_the_float_product(layer_of, strategy, is_static, is_symmetric):
    layer = layer_of(strategy, is_static, is_symmetric)
    if is_static:
        layer.input_scale.data.fill_(1 / 127 if is_symmetric else 1 / 255)
    if is_static and not is_symmetric:
        layer.input_zero_point.data.fill_(-128)
    scales = layer.weight_scale.data.flatten()
    if strategy == "tensor":
        scales = torch.cat([s.expand(width) for s, width in zip(scales, WIDTHS, strict=True)])
    x = torch.rand(5, K)
    expected = x @ (layer.weight.data * scales[:, None]).T + layer.bias

    layer.quant_method.process_weights_after_loading(layer)
    run = torch.compile(layer, fullgraph=True, dynamic=True, backend="eager")
    assert error(run(x)[0], expected) < 0.01
    assert layer.weight.stride() == (112, 1)


def test_layers_that_it_cannot_serve_fall_back_with_one_warning(layer_of, said):
    for _ in range(2):
        layer = layer_of(is_symmetric=False, k=66000)
        layer.quant_method.process_weights_after_loading(layer)
        assert layer.weight.shape == (66000, sum(WIDTHS)), "as CUTLASS holds it"
    (warning,) = (text for level, text in said() if level == "WARNING")
    assert "the limit is 65793" in warning


def test_an_int8_head_runs_on_it(worker, tmp_path):
    int8 = float_model(tie_word_embeddings=False)
    model = worker.load(
        save(int8, tmp_path, "int8", rotate=False, head=True), VLLM_PLUGINS="lttune"
    )
    x = torch.randn(3, 256).bfloat16()
    assert "lm_head" in layers_of(model)
    assert torch.equal(model.compute_logits(x), int8.lm_head(x))


def test_its_fp8_kernel_comes_before_cutlass(worker):
    from vllm.model_executor.kernels.linear import init_fp8_linear_kernel
    from vllm.model_executor.layers.quantization.utils import quant_utils

    worker.load_plugins(VLLM_PLUGINS="lttune")
    keys = quant_utils.kFp8DynamicTokenSym, quant_utils.kFp8StaticChannelSym
    with set_current_vllm_config(VllmConfig(device_config=DeviceConfig("cpu"))):
        found = init_fp8_linear_kernel(*keys, torch.bfloat16, torch.bfloat16, (48, 64))
    assert type(found).__name__ == "LttuneFp8Kernel"


@pytest.mark.parametrize(
    ("m", "scales", "is_ours"),
    [
        (16, (16, 48), True),
        (16, (16, 1), False),
        (16, (1, 1), False),
        (512, (512, 48), False),
        (2, (2, 48), False),
    ],
)
def test_fp8_runs_on_lttune_only_where_it_is_tuned_and_leads(
    monkeypatch, tmp_path, m, scales, is_ours
):
    from lttune.core.plan import KernelPlan
    from lttune.ops.dense import lt_plans
    from lttune.vllm import fp8
    from tests.cache.samples import entry, write_cache
    from tests.dry_gpu import DryGpu

    DryGpu(monkeypatch)
    monkeypatch.setattr(lt_plans, "heuristic", lambda *_: [])  # It needs a GPU.
    kind = "gemm", "float8_e4m3fn", "bfloat16", "row_scales"
    plan = KernelPlan.of("plain", tile_m=64, tile_n=64)
    rows = [entry(tuned, 64, 48, kind=kind, plan=plan, origin=Origin()) for tuned in (16, 512)]
    monkeypatch.setenv("LTTUNE_CACHE", str(write_cache(tmp_path / "cache.csv", rows)))
    fp8.is_tuned.cache_clear()
    x_scale, w_scale = map(torch.ones, scales)
    assert (
        fp8.takes(torch.ones(m, 64), torch.ones(48, 64), w_scale, x_scale, None, torch.bfloat16)
        == is_ours
    )
