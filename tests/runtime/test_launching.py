"""From the public calls to the bytes that each kernel is given."""

import struct

import pytest

import lttune


@pytest.fixture
def int8(torch):
    return lambda *shape: torch.zeros(shape, dtype=torch.int8)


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
    experts, w_scale = torch.zeros(5, 2, dtype=torch.int64), torch.ones(4, 32)
    out = lttune.gather_gemm_scatter(int8(5, 64), int8(4, 32, 64), experts, w_scale=w_scale)
    route, gather = (launch.fields for launch in dry.launches)
    assert (route["experts"], route["slots"], route["index_bytes"]) == (experts.data_ptr(), 10, 8)
    assert gather["schedule.in_rows"] == route["rows"]
    assert (gather["w_scale.group_stride"], gather["out"]) == (32, out.data_ptr())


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
