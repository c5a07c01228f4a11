"""From the layouts of a caller's arrays to a call. Layouts are tuples, so no GPU is needed."""

import math
from types import SimpleNamespace

import pytest

import lttune
from lttune.core.call import Operands
from lttune.core.dtypes import FP8
from lttune.core.problem import Problem
from lttune.ops import GATHER, OPERATIONS
from lttune.ops.arguments import Arguments
from lttune.ops.dense.float_gemm import cublaslt_reads_terms

KIND = SimpleNamespace(name="PyTorch", strides_are_bytes=False)
ALIGNED = Operands._make([256] * len(Operands._fields))


def dense(dtype, *shape):
    return shape, tuple(math.prod(shape[at + 1 :]) for at in range(len(shape))), dtype, 0


def fp8_call(w_scale=None, x_scale=None, bias=None, aligned=ALIGNED):
    layouts = Operands(dense(FP8, 8, 64), dense(FP8, 32, 64), None, w_scale, x_scale, bias)
    return OPERATIONS["gemm", FP8].call(Arguments(KIND, layouts, aligned), False)


ONE, CHANNELS, TOKENS = dense("float32"), dense("float32", 32), dense("float32", 8, 1)


@pytest.mark.parametrize(
    ("terms", "variant", "is_dense"),
    [
        ((), "", True),
        ((ONE, ONE, dense("bfloat16", 32)), "bias", True),
        ((CHANNELS, TOKENS), "row_scales", True),
        ((CHANNELS, ONE), "row_scales", False),
        ((CHANNELS, None), "row_scales", False),
        ((float, ONE), "", False),
        ((None, None, dense("bfloat16", 1)), "bias", False),
        ((ONE, ONE, None, ALIGNED._replace(x_scale=4)), "", False),
    ],
)
def test_a_float_calls_terms_give_its_variant(terms, variant, is_dense):
    call, operation = fp8_call(*terms), OPERATIONS["gemm", FP8]
    problem = Problem(8, 64, 32, "gemm", FP8, "bfloat16", variant)
    tuned = operation.tuned_call(problem)
    constant = problem._replace(variant=f"constant_weights_{variant}".rstrip("_"))
    assert operation.problems(call) == operation.problems(tuned) == [problem, constant]
    assert operation.problems(call._replace(constant_weights=True)) == [constant, problem]
    assert call._replace(terms=()) == tuned._replace(terms=())
    assert (cublaslt_reads_terms(call), cublaslt_reads_terms(tuned)) == (is_dense, True)


@pytest.mark.parametrize("rows", [2, 16])
def test_a_routed_call_is_the_one_that_is_tuned(rows):
    arrays = dense("int8", rows, 64), dense("int8", 5, 32, 64), None, dense("float32", 5, 32)
    layouts = Operands(*arrays, rules=dense("int32", 2, 8))
    call = GATHER.call(Arguments(KIND, layouts, ALIGNED), None, "")
    (problem,) = GATHER.problems(call)
    assert problem == Problem(16, 64, 32, GATHER.name, "int8", "bfloat16", "experts5")
    assert call.rules == GATHER.tuned_call(problem).rules
    with pytest.raises(lttune.Error, match=r"w_scale must be \[5, 32\]"):
        GATHER.call(Arguments(KIND, layouts._replace(w_scale=CHANNELS), ALIGNED), None, "")
