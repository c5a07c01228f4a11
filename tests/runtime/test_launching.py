"""From the public calls to the bytes that each kernel is given."""

import struct
from functools import partial

import pytest

import lttune
from lttune.cache.entry import Entry, Origin, Role, Settings, Source
from lttune.cache.writing import CacheFile
from lttune.core.plan import KernelPlan
from lttune.core.problem import Problem
from lttune.kernels.ampere import GENERAL
from lttune.kernels.hopper import Hopper
from lttune.kernels.plain import PLAIN
from lttune.runtime import caches, launching
from tests.gpu.cases import forcing


@pytest.mark.parametrize(("m", "kernel"), [(3, "decode"), (300, "hopper")])
def test_a_kernel_gets_the_callers_arrays(dry, torch, int8, m, kernel):
    x, w, w_scale = int8(m, 288)[:, :256], int8(96, 256), torch.ones(96, 2)[:, :1]
    bias = torch.ones(96, dtype=torch.float16)
    out = lttune.gemm_dequant(x, w, w_scale, x_scale=0.5, bias=bias, out_dtype="float16")
    (launch,) = dry.launches
    expected = {"x": x.data_ptr(), "w": w.data_ptr(), "out": out.data_ptr(), "m": m, "n": 96}
    expected |= {"k": 256, "x_stride": 288, "w_stride": 256, "out_stride": 96}
    expected |= {"w_scale.data": w_scale.data_ptr(), "w_scale.stride": 2, "w_scale.is_number": 0}
    expected |= {"x_scale.data": int.from_bytes(struct.pack("<f", 0.5), "little")}
    expected |= {"x_scale.is_number": 1, "bias.data": bias.data_ptr(), "bias.dtype": 2}
    assert {name: launch.fields[name] for name in expected} == expected
    assert (launch.name, out.shape, out.dtype) == (kernel, (m, 96), torch.float16)


def test_an_empty_output_launches_nothing(dry, int8):
    assert lttune.gemm_dequant(int8(0, 64), int8(8, 64), 1.0).shape == (0, 8)
    assert dry.launches == []


def test_experts_are_routed_and_then_multiplied(dry, torch, int8):
    experts, w_scale = torch.zeros(50, 2, dtype=torch.int64), torch.ones(4, 32)
    out = lttune.gather_gemm_scatter(int8(50, 64), int8(4, 32, 64), experts, w_scale=w_scale)
    route, gemm = (launch.fields for launch in dry.launches)
    found = [route[f"choices.{name}"] for name in ("experts", "slots", "index_bytes")]
    assert found == [experts.data_ptr(), 100, 8]
    assert gemm["sorted.slots"] == route["sorted"]
    assert (gemm["w_scale.group_stride"], gemm["out"]) == (32, out.data_ptr())


@pytest.mark.parametrize(("tokens", "kernels"), [(2, []), (50, ["route"])])
def test_a_routing_is_sorted_once_and_a_few_tokens_never(dry, torch, int8, tokens, kernels):
    routing = lttune.Routing(torch.zeros(tokens, 2, dtype=torch.int32), 4)
    run = partial(
        lttune.gather_gemm_scatter, w=int8(4, 32, 16), rules=routing, w_scale=torch.ones(4, 32)
    )
    assert run(int8(tokens, 16), gate="silu").shape == (2 * tokens, 16)
    assert run(int8(2 * tokens, 16)).shape == (2 * tokens, 32)
    assert [launch.name for launch in dry.launches[:-2]] == kernels


def test_a_gate_halves_the_output_and_passes_over_a_tile_that_cannot_take_it(dry, int8):
    swapped = dict(zip(Hopper().names, (16, 64, 256, 1, 1, 0, 1, 1, 1, 221, 4), strict=True))
    cache = forcing(KernelPlan.of("hopper", **swapped), 16, 512, 256)
    for gate, channels in (None, 256), ("gelu", 128):
        out = lttune.gemm_dequant(int8(16, 512), int8(256, 512), 1.0, gate=gate, cache=cache)
        launch = dry.launches[-1]
        assert out.shape[1] == launch.fields["n"] == channels
        assert dict(launch.build.macros)["SWAPPED"] == (not gate)


def test_the_glue_names_its_wrong_arguments(dry, torch, int8):
    x, weight = torch.ones(4, 8), torch.ones(8)
    for message, call in {
        "gate must be silu or": lambda: lttune.gemm_dequant(int8(4, 8), int8(2, 8), 1, gate="relu"),
        "not N = 3": lambda: lttune.gemm_dequant(int8(4, 8), int8(3, 8), 1, gate="silu"),
        "norm_weight must be 8 adjacent": lambda: lttune.norm_quantize(x, weight[:7]),
        "norm_weight must be float32": lambda: lttune.norm_quantize(x, weight.half()),
        "norm_weight must be a PyTorch array": lambda: lttune.norm_quantize(x, None),
        "eps must be from 0 to 1": lambda: lttune.norm_quantize(x, weight, -1),
        "eps must be a number": lambda: lttune.norm_quantize(x, weight, x),
        r"residual must be \[4, 8\]": lambda: lttune.norm_quantize(x, weight, residual=x[:2]),
        "residual must be a PyTorch array": lambda: lttune.norm_quantize(x, weight, residual=1),
        "dtype must be int8 or": lambda: lttune.quantize(x, dtype="int4"),
        "has no zero points": lambda: lttune.quantize(x, dtype="fp8", asymmetric=True),
        "one for each of x's 4 rows": lambda: lttune.sum_choices(x, x),
        "count must be from 1": lambda: lttune.Routing(x.int(), 0),
        "experts must be int32 or int64": lambda: lttune.Routing(x, 4),
    }.items():
        with pytest.raises(lttune.Error, match=message):
            call()


def test_quantize(dry, torch):
    x = torch.ones(3, 80, dtype=torch.bfloat16)[:, :64]
    values, scales = lttune.quantize(x)
    (launch,) = dry.launches
    found = [launch.fields[name] for name in ("x", "values", "scales", "x_stride", "k")]
    assert (found, launch.blocks) == (
        [x.data_ptr(), values.data_ptr(), scales.data_ptr(), 80, 64],
        3,
    )


def test_wrong_arguments_are_named(dry, torch, int8):
    arguments = {"x": int8(8, 64), "w": int8(32, 64), "w_scale": torch.ones(32)}
    for message, changes in {
        "x must be int8": {"x": torch.ones(8, 64)},
        r"w must be \[N, K\]": {"w": int8(32, 48)},
        "w must be row-major": {"w": int8(64, 32).T},
        "w_scale must be a PyTorch array": {"w_scale": None},
        "x_scale must hold 1 or 8": {"x_scale": torch.ones(32)},
        "bias must be a PyTorch array like x, not float": {"bias": 1.0},
        "bias must be float32 or bfloat16": {"bias": torch.ones(32).half()},
        r"out must be \[8, 32\]": {"out": torch.ones(8, 8)},
        "cache must come from": {"cache": "cache.csv"},
    }.items():
        with pytest.raises(lttune.Error, match=message):
            lttune.gemm_dequant(**arguments | changes)


def test_zero_points_come_with_sums_and_a_lower_limit(dry, torch, int8):
    x, w, w_sums = int8(4, 64), int8(8, 64), torch.zeros(8, dtype=torch.int32)
    lttune.gemm_dequant(x, w, 1.0, x_zero_point=-3, w_sums=w_sums)
    (launch,) = dry.launches
    assert ("HAS_X_ZERO_POINT", 1) in launch.build.macros
    assert launch.fields["x_zero_point.data"] == 2**32 - 3
    assert launch.fields["w_sums.data"] == w_sums.data_ptr()
    for message, inputs, terms in [
        ("go together", (x, w), {"x_zero_point": 1}),
        ("x_zero_point must be a PyTorch array", (x, w), {"x_zero_point": 0.5, "w_sums": w_sums}),
        ("no int32 holds", (x, w), {"x_zero_point": 2**31, "w_sums": w_sums}),
        ("limit is 65793", (int8(1, 65794), int8(8, 65794)), {"x_zero_point": 1, "w_sums": w_sums}),
    ]:
        with pytest.raises(lttune.Error, match=message):
            lttune.gemm_dequant(*inputs, 1.0, **terms)


def test_only_rows_that_are_not_aligned_are_copied(dry, int8):
    x, w = int8(40, 3420), int8(96, 3424)[:, :3420]
    lttune.gemm_dequant(x, w, 1.0, constant_weights=True)
    copy, gemm = (launch.fields for launch in dry.launches)
    assert (copy["from"], copy["stride"], copy["rows"]) == (x.data_ptr(), 3420, 40)
    assert (gemm["x"], gemm["x_stride"], gemm["w"]) == (copy["to"], 3424, w.data_ptr())
    assert gemm["constant_weights"]

    lttune.gemm_dequant(x[:1], w.contiguous(), 1.0, constant_weights=True)
    copy, gemm = dry.launches[2:]
    assert (gemm.name, gemm.fields["x"], gemm.fields["w"]) == (
        "decode",
        x.data_ptr(),
        copy.fields["to"],
    )
    assert not gemm.fields["constant_weights"], "the copy has only just written them"


def test_out_may_share_a_buffer_with_an_input_but_no_byte(dry, torch, int8):
    buffer, w = int8(8, 128), int8(32, 64)
    x = buffer[:, :64]
    lttune.gemm_dequant(x, w, 1.0, out=buffer[:, 64:].view(torch.bfloat16))
    assert len(dry.launches) == 1
    with pytest.raises(lttune.Error, match="out overlaps x"):
        lttune.gemm_dequant(x, w, 1.0, out=buffer[:, 62:126].view(torch.bfloat16))
    out = torch.ones(8, 32)
    with pytest.raises(lttune.Error, match="out overlaps w_scale"):
        lttune.gemm_dequant(x, w, out[7], out=out)


def test_a_scale_that_changes_is_prepared_once(dry, int8):
    x, w = int8(4, 64), int8(8, 64)
    for step in range(50):
        lttune.gemm_dequant(x, w, 1.0, x_scale=step / 7, constant_weights=None)
    assert launching._prepare.cache_info().currsize == 1
    assert len({launch.fields["x_scale.data"] for launch in dry.launches}) == 50


def test_experts_take_a_column_of_scales_each(dry, torch, int8):
    experts, w_scale = torch.zeros(5, 2, dtype=torch.int64), torch.ones(4, 32, 1)
    lttune.gather_gemm_scatter(int8(5, 64), int8(4, 32, 64), experts, w_scale=w_scale)
    assert [dry.launches[-1].fields[f"w_scale.{s}"] for s in ("group_stride", "stride")] == [32, 1]


def test_a_launch_follows_its_operands_device(dry, torch, int8):
    dry.device, dry.stream = 1, 77
    lttune.gemm_dequant(int8(4, 64), int8(8, 64), 1.0)
    lttune.quantize(torch.ones(4, 64))
    assert [(launch.device, launch.stream) for launch in dry.launches] == [(0, 77)] * 2
    assert dry.device == 1


def test_reload_takes_a_retuned_file_and_keeps_the_old_rows_if_it_is_bad(
    dry, int8, tmp_path, monkeypatch
):
    path, x, w = tmp_path / "cache.csv", int8(4, 64), int8(8, 64)
    monkeypatch.setattr(caches, "_loaded", {})
    monkeypatch.setenv("LTTUNE_CACHE", str(path))

    def tune(plan):
        problem = Problem(4, 64, 8, "gemm_dequant", "int8", "bfloat16")
        path.unlink(missing_ok=True)
        origin = Origin(Source.MEASURED, dry.gpu.name, "13.1.0", Settings())
        CacheFile(path).append([Entry(problem, plan, 1.0, 0, Role.BEST, origin)])

    def kernel():
        lttune.gemm_dequant(x, w, 1.0)
        return dry.launches[-1].name

    tune(PLAIN)
    assert kernel() == "plain"
    tune(GENERAL)
    assert kernel() == "plain"
    lttune.reload()
    assert kernel() == "ampere"
    path.unlink()
    with pytest.raises(lttune.Error, match=r"cache\.csv"):
        lttune.reload()
    assert kernel() == "ampere"
