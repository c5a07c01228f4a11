import pytest

import lttune
from lttune.core.problem import Problem
from lttune.kernels import grouped
from lttune.ops import GATHER
from tests.dry_gpu import A100, H100


@pytest.mark.parametrize(
    ("counts", "message"),
    [
        ([], "1 to 4096 groups"),
        (3, "1 to 4096 groups"),
        ([1, -1], r"counts\[1\]"),
        ([1.5], "whole"),
    ],
)
def test_bad_counts_are_refused_before_the_gpu_is_asked(counts, message):
    with pytest.raises(lttune.Error, match=message):
        lttune.Rulebook([], [], counts, in_rows=1, out_rows=1)


def call_of(m, k, n, dtype="int8", experts=8):
    out_dtype = "bfloat16" if dtype == "int8" else dtype
    return GATHER.tuned_call(Problem(m, k, n, GATHER.name, dtype, out_dtype, f"experts{experts}"))


@pytest.mark.parametrize("dtype", ["int8", "float16", "float32", "float64"])
def test_every_size_has_a_tile(dtype):
    for size in (0, 1, 3, 16, 17, 64, 65, 129, 10**5, 10**6):
        assert grouped.hints(A100, call_of(size, size, size, dtype))


@pytest.mark.parametrize(
    ("gpu", "m", "k", "kernel", "tile_m"),
    [
        (H100, 2, 4096, "decode_experts", 8),
        (A100, 32, 4096, "decode_experts", 8),
        (H100, 256, 4096, "hopper_experts", 64),
        (H100, 4096, 4096, "hopper_experts", 128),
        (A100, 4096, 4096, "gather", 128),
        (H100, 2, 4099, "gather", 16),
    ],
)
def test_the_default_for_int8_experts(gpu, m, k, kernel, tile_m):
    plan = grouped.hints(gpu, call_of(m, k, 7168))[0]
    assert (plan.kernel, plan.settings["tile_m"]) == (kernel, tile_m)


@pytest.mark.parametrize(("tokens", "tile_n"), [(1, 16), (16, 32)])
def test_only_a_few_tokens_get_narrow_tiles_by_default(tokens, tile_n):
    problem = Problem(8 * tokens, 768, 2048, GATHER.name, "int8", "bfloat16", "experts128")
    default = grouped.hints(H100, GATHER.tuned_call(problem))[0]
    assert (default.kernel, default.settings["tile_n"]) == ("decode_experts", tile_n)
