"""Selection and weight processing, by real vLLM's own code. The layers run on the CPU."""

import itertools
from importlib.util import find_spec

import pytest

from lttune.cache.entry import Origin

pytestmark = pytest.mark.skipif(not find_spec("vllm"), reason="needs vLLM")
WIDTHS, K = [32, 8, 8], 100


@pytest.fixture(autouse=True)
def second_of_two_ranks(monkeypatch):
    from vllm.model_executor import parameter

    monkeypatch.setattr(parameter, "get_tensor_model_parallel_rank", lambda: 1)
    monkeypatch.setattr(parameter, "get_tensor_model_parallel_world_size", lambda: 2)


def layer_of(torch, strategy="channel", is_static=False, is_symmetric=True, k=K):
    from vllm.model_executor.layers.quantization.compressed_tensors.schemes import (
        CompressedTensorsW8A8Int8,
    )

    scheme, layer = CompressedTensorsW8A8Int8(strategy, is_static, is_symmetric), torch.nn.Module()
    scheme.create_weights(layer, WIDTHS, k, torch.bfloat16, weight_loader=None)
    layer.weight.data.random_(-128, 128)
    layer.weight_scale.data.uniform_(0.01, 0.02)
    return scheme, layer


@pytest.mark.parametrize(
    ("variables", "kernel"),
    [
        ({}, "Cutlass"),
        ({"LTTUNE_CACHE": "h100-llama-3.1-8b"}, "Lttune"),
        ({"LTTUNE_CACHE": "absent.csv"}, "Cutlass"),
        ({"VLLM_PLUGINS": "lttune"}, "Lttune"),
        ({"VLLM_PLUGINS": "lttune", "VLLM_DISABLED_KERNELS": "LttuneInt8Kernel"}, "Cutlass"),
        ({"VLLM_PLUGINS": "lttune", "capability": (7, 5)}, "Cutlass"),
    ],
)
def test_which_kernel_vllm_selects(torch, plugin, variables, kernel):
    plugin(**variables)
    assert type(layer_of(torch)[0].kernel).__name__.startswith(kernel)


def test_a_model_compiled_without_the_plugin_is_not_reused(plugin):
    from vllm import envs

    before = envs.compile_factors()
    plugin(LTTUNE_CACHE="h100-llama-3.1-8b")
    assert envs.compile_factors().keys() - before.keys() == {"LTTUNE_PLUGIN"}


@pytest.mark.parametrize("cache", ["h100-llama-3.1-8b", "only-on-the-workers.csv"])
def test_ray_hands_our_variables_on(plugin, cache):
    from vllm.ray.ray_env import get_env_vars_to_copy

    given = {"LTTUNE_CACHE": cache, "LTTUNE_RECORD": "", "THEIR_OWN": "1"}
    plugin(**given, VLLM_RAY_EXTRA_ENV_VAR_PREFIXES_TO_COPY="THEIR_")
    assert get_env_vars_to_copy() >= {*given, "LTTUNE_KERNEL_DIR"}


@pytest.mark.parametrize(
    ("strategy", "is_static", "is_symmetric"),
    list(itertools.product(("channel", "tensor"), (False, True), (True, False))),
)
def test_every_scheme_gives_the_float_product(torch, plugin, strategy, is_static, is_symmetric):
    plugin(VLLM_PLUGINS="lttune")
    scheme, layer = layer_of(torch, strategy, is_static, is_symmetric)
    if is_static:
        layer.input_scale.data.fill_(1 / 127 if is_symmetric else 1 / 255)
    if is_static and not is_symmetric:
        layer.input_zero_point.data.fill_(-128)
    scales = layer.weight_scale.data.flatten()
    if strategy == "tensor":
        scales = torch.cat([s.expand(width) for s, width in zip(scales, WIDTHS, strict=True)])
    x, bias = torch.rand(5, K), torch.randn(sum(WIDTHS))
    expected = x @ (layer.weight.data * scales[:, None]).T + bias

    scheme.process_weights_after_loading(layer)
    run = torch.compile(scheme.apply_weights, fullgraph=True, dynamic=True, backend="eager")
    assert (run(layer, x, bias) - expected).norm() < 0.01 * expected.norm()
    assert layer.weight.stride() == (112, 1)


def test_the_ranks_of_a_row_parallel_layer_add_up(torch, plugin):
    plugin(VLLM_PLUGINS="lttune")
    _, whole = layer_of(torch, k=2 * K)
    x, total = torch.rand(5, 2 * K), 0
    for rank in 0, 1:
        scheme, layer = layer_of(torch, is_symmetric=False)
        layer.weight.tp_rank = rank
        layer.weight.load_row_parallel_weight(whole.weight.data)
        layer.weight_scale.load_row_parallel_weight(whole.weight_scale.data)
        scheme.process_weights_after_loading(layer)
        total += scheme.apply_weights(layer, x.chunk(2, 1)[rank], None)
    expected = x @ (whole.weight.data * whole.weight_scale.data).T
    assert (total - expected).norm() < 0.01 * expected.norm()


def test_layers_that_it_cannot_serve_fall_back_with_one_warning(torch, plugin, said):
    plugin(VLLM_PLUGINS="lttune")
    for _ in range(2):
        scheme, layer = layer_of(torch, is_symmetric=False, k=66000)
        scheme.process_weights_after_loading(layer)
        assert layer.weight.shape == (66000, sum(WIDTHS)), "as CUTLASS holds it"
    ((_, warning),) = said()
    assert "the limit is 65793" in warning


@pytest.mark.parametrize(
    ("variables", "is_ours"),
    [({}, True), ({"capability": (8, 9)}, False), ({"VLLM_BATCH_INVARIANT": "1"}, False)],
)
def test_which_fp8_kernel_vllm_selects(torch, plugin, variables, is_ours):
    from vllm.config import DeviceConfig, VllmConfig, set_current_vllm_config
    from vllm.model_executor.kernels.linear import init_fp8_linear_kernel
    from vllm.model_executor.layers.quantization.utils import quant_utils

    plugin(VLLM_PLUGINS="lttune", **variables)
    keys = quant_utils.kFp8DynamicTokenSym, quant_utils.kFp8StaticChannelSym
    with set_current_vllm_config(VllmConfig(device_config=DeviceConfig("cpu"))):
        found = init_fp8_linear_kernel(*keys, torch.bfloat16, torch.bfloat16, (48, 64))
    assert type(found).__name__.startswith("Lttune") == is_ours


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
    torch, monkeypatch, tmp_path, m, scales, is_ours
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
