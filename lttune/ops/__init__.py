"""The register of the operations."""

from collections.abc import Sequence
from typing import Any

from lttune.core.problem import Problem, Shape
from lttune.core.variant import Variant
from lttune.errors import ArgumentError
from lttune.ops.dense.float_gemm import FloatGemm
from lttune.ops.dense.gemm import Gemm
from lttune.ops.dense.gemm_dequant import GemmDequant
from lttune.ops.gather.operation import GatherGemmScatter
from lttune.ops.operation import Operation

GEMM, GEMM_DEQUANT, GATHER = Gemm(), GemmDequant(), GatherGemmScatter()
_ALL: tuple[Operation[Any], ...] = GEMM, GEMM_DEQUANT, FloatGemm(), GATHER
# By name and by the dtype of the inputs.
OPERATIONS = {(each.name, dtype): each for each in _ALL for dtype in each.dtypes}
# Operations of one name take the same arguments, which tell the dtype.
CALLS = {each.name: each.call for each in _ALL}
NAMES = tuple(CALLS)


def operation_of(problem: Problem) -> Operation[Any]:
    if (problem.op, problem.dtype) not in OPERATIONS:
        raise ArgumentError(f"this lttune has no {problem.op} for {problem.dtype}")
    return OPERATIONS[problem.op, problem.dtype]


def problems_of(
    shapes: Sequence[Shape], names: Sequence[str], out_dtype: str, constant_weights: bool
) -> list[Problem]:
    """Each shape's problems under those of the named operations that can run it."""
    variant = str(Variant(bool(constant_weights)))
    problems = [
        problem
        for shape in shapes
        for name in names
        if (operation := OPERATIONS.get((name, shape.dtype)))
        and (problem := operation.problem(shape, out_dtype, variant))
    ]
    if shapes and not problems:
        raise ArgumentError(
            f"{' or '.join(names)} cannot run {' '.join(filter(None, shapes[0].form))}. "
            f"{GEMM_DEQUANT.name} needs int8, and {GATHER.name} alone has groups or experts"
        )
    return problems
