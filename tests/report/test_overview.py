from dataclasses import replace

import pytest

import lttune
from lttune.cache.entry import Role, Settings
from lttune.core.plan import KernelPlan
from lttune.report.overview import overview
from tests.cache.samples import A100, H100, dequant, entry

KERNEL = KernelPlan.of("decode", tile_m=8)


def table(entries, cache=None, height=40):
    """The lines between the heading and the legend."""
    lines = overview(entries, cache or entries, height)
    return [" ".join(line.split()) for line in lines[2 : lines.index("")]]


def test_each_range_of_m_gets_the_geomean_of_its_rows():
    speedups = {1: 1, 32: 4, 33: 3, 512: 3, 513: 1.5}
    rows = [entry(m, time_ms=1, default_time_ms=gain) for m, gain in speedups.items()]
    assert table(rows) == [
        "On NVIDIA H100 with cuBLASLt 12.9.1, measured",
        "gemm (int8 to int32): 5 shapes, 2.22x",
        "512 1024 2.00x 3.00x 1.50x 2.00x 3.00x 1.50x - - -",
    ]


def test_the_limit_is_the_datasheets():
    board = replace(H100, gpu="NVIDIA H100 80GB HBM3")
    # Twice the time to read 3.35 GB, and four times that of 1979 tera-operations.
    decode = entry(1, 100_000, 33_500, time_ms=2, origin=board)
    prefill = entry(100_000, 100_000, 98_950, time_ms=4000, origin=board)
    assert [line.split()[-3:] for line in table([decode, prefill])[2:]] == [
        ["50%", "-", "-"],
        ["-", "-", "25%"],
    ]


@pytest.mark.parametrize(
    ("change", "gain"),
    [
        ({}, "3.00x"),
        ({"role": Role.PADDLE}, "3.00x"),
        ({"origin": A100}, "-"),
        ({"origin": replace(H100, settings=Settings(warm=True))}, "-"),
        ({"plan": KERNEL}, "-"),
        ({"m": 2}, "-"),
    ],
    ids=["best", "Paddle's", "another GPU", "warm", "no algorithm", "another M"],
)
def test_a_fused_kernel_is_set_against_cublaslts_own_pick_on_the_same_terms(change, gain):
    fused = entry(kind=dequant(), plan=KERNEL, time_ms=2, default_time_ms=2.5)
    gemm = entry(time_ms=4, default_time_ms=6, **change)
    assert table([fused], [fused, gemm])[-1] == f"512 1024 1.25x - - {gain} - - - - -"


def test_paddles_rows_show_only_where_there_are_no_others():
    paddles = entry(role=Role.PADDLE)
    assert table([entry(), paddles]) == table([entry()])
    assert table([paddles])[1] == "gemm (int8 to int32) for Paddle's file: 1 shape"


def test_the_layers_without_room_share_a_line():
    rows = [entry(n=n, time_ms=1, default_time_ms=n) for n in (1, 2, 4, 8)]
    assert [line[:12] for line in table(rows, height=10)[2:]] == ["512 1 1.00x ", "3 more 4.00x"]
    assert table(rows, height=9)[2].startswith("4 layers 2.83x")


@pytest.mark.parametrize("height", [10, 11, 19, 50])
@pytest.mark.parametrize(("gpus", "layers"), [(1, 1), (1, 100), (3, 5), (40, 2)])
def test_any_cache_fits_the_screen_and_says_what_it_left_out(gpus, layers, height):
    rows = [
        entry(n=n + 1, kind=kind, origin=replace(H100, gpu=f"GPU {gpu}"))
        for gpu in range(gpus)
        for n in range(layers)
        for kind in ((), dequant())
    ]
    lines = overview(rows, rows, height)
    assert len(lines) <= height
    left_out = sum(int(line.split()[1]) for line in lines if line.startswith("And "))
    assert sum(line.startswith("gemm") for line in lines) + left_out == 2 * gpus


def test_the_shipped_cache_fits_80_columns():
    cache = lttune.load("h100-llama-3.1-8b")
    assert max(map(len, overview(list(cache), cache, 19))) <= 80
