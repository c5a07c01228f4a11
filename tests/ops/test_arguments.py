"""From the layouts of a caller's arrays to a call. Layouts are tuples, so no GPU is needed."""

import math
from types import SimpleNamespace

import pytest

import lttune
from lttune.core.problem import FP8, Problem
from lttune.ops import OPERATIONS
from lttune.ops.arguments import Alignments
from lttune.ops.dense.arguments import gemm_call
from lttune.ops.gather.arguments import gather_call

KIND = SimpleNamespace(name="PyTorch", strides_are_bytes=False)
ALIGNED = Alignments(256, 256, 16)


def dense(dtype, *shape):
    return shape, tuple(math.prod(shape[at + 1 :]) for at in range(len(shape))), dtype, 0


def fp8_call(w_scale=None, x_scale=None, bias=None, aligned=ALIGNED):
    arrays = dense(FP8, 8, 64), dense(FP8, 32, 64), None, w_scale, x_scale, bias
    return gemm_call(KIND, None, None, aligned, *arrays)


ONE, CHANNELS, TOKENS = dense("float32"), dense("float32", 32), dense("float32", 8, 1)


@pytest.mark.parametrize(
    ("terms", "variant", "is_dense"),
    [
        ((), "", True),
        ((ONE, ONE, dense("bfloat16", 32)), "bias", True),
        ((CHANNELS, TOKENS), "row_scales", True),
        ((CHANNELS, ONE), "row_scales", False),
        ((CHANNELS, None), "row_scales", False),
        ((b"\0\0\0@", ONE), "", False),
        ((None, None, dense("bfloat16", 1)), "bias", False),
        ((ONE, ONE, None, Alignments(256, 256, 4)), "", False),
    ],
)
def test_a_float_calls_terms_give_its_variant(terms, variant, is_dense):
    call = fp8_call(*terms)
    problem = Problem(8, 64, 32, "gemm", FP8, "bfloat16", variant)
    assert OPERATIONS["gemm", FP8].problems(call) == [problem]
    assert call.geometry == OPERATIONS["gemm", FP8].tuned_call(problem).geometry
    assert call.epilogue.is_dense == is_dense


@pytest.mark.parametrize("rows", [2, 16])
def test_a_routed_call_is_the_one_that_is_tuned(rows):
    op = "gather_gemm_scatter"
    arrays = dense("int8", rows, 64), dense("int8", 5, 32, 64), None, dense("float32", 5, 32)
    call = gather_call(KIND, None, None, ALIGNED, *arrays, None, None, dense("int32", 2, 8))
    (problem,) = OPERATIONS[op, "int8"].problems(call)
    assert problem == Problem(16, 64, 32, op, "int8", "bfloat16", "experts5")
    assert call.rules == OPERATIONS[op, "int8"].tuned_call(problem).rules
    with pytest.raises(lttune.Error, match=r"w_scale must be \[5, 32\]"):
        gather_call(
            KIND, None, None, ALIGNED, *arrays[:3], CHANNELS, None, None, dense("int32", 2, 8)
        )
