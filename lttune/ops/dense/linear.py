"""A linear layer: quantise the activations into scratch memory, then multiply."""

from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any

from lttune.core.call import FULL_ALIGNMENT, GATES, Call, Operands, TermLayout
from lttune.core.dtypes import FP8
from lttune.core.layer import Epilogue, Prologue, Weight
from lttune.core.plan import KernelPlan, Plan
from lttune.core.scheme import quantized_length
from lttune.core.untracked import Untracked
from lttune.cuda.machine import Machine
from lttune.cuda.nvrtc import Build
from lttune.errors import ArgumentError
from lttune.kernels import quantize
from lttune.kernels.binding import Bound, aligned
from lttune.kernels.quantize import Norm, QuantizeCall
from lttune.ops.arguments import Arguments, Array
from lttune.ops.dense.arguments import dense_call
from lttune.ops.dense.dense_gemm import DenseGemm
from lttune.ops.dense.float_gemm import FloatGemm
from lttune.ops.dense.gemm_dequant import GemmDequant
from lttune.ops.glue import quantize_call

# A launch puts the addresses of these before its operands. The GEMM gets three in their places.
_MADE = "values", "scales", "zero_points", "ranges"
_with_quantized = itemgetter(
    *map(("x", "x_scale", "x_zero_point", "", *Operands._fields).index, Operands._fields)
)
_SHARED = Operands._fields.index("quantized")


def _norm(given: Arguments, prologue: Prologue) -> Norm | None:
    centers = prologue.norm_centers
    if given.has("norm_bias") and not centers:
        raise ArgumentError("only a LayerNorm has a bias")
    if given.has("norm_weight") and not given.has("quantized"):
        return Norm(prologue.norm_eps, prologue.norm_adds_one, prologue.keeps_norm, centers)
    if given.has("norm_weight"):
        raise ArgumentError("x that a sibling has quantised takes no norm")
    if prologue.returns_floats or centers:
        raise ArgumentError("a residual needs a norm, and a norm needs a weight")
    return None


def linear_calls(
    given: Arguments, weight: Weight, prologue: Prologue, epilogue: Epilogue
) -> tuple[QuantizeCall, Call]:
    """The parts give the options, and `given` the arrays."""
    dtype = given.array("w", ("int8", FP8)).dtype
    gate, activation = epilogue.gate, epilogue.activation
    if (gate or activation) and dtype == FP8:
        raise ArgumentError("a gate needs int8 weights, and so does an activation")
    if activation and (gate or activation not in GATES):
        raise ArgumentError(f"activation must be {' or '.join(GATES)}, in a call without a gate")
    scheme = weight.per_tensor, given.has("w_sums"), weight.rotation, dtype
    first = quantize_call(given, True, *scheme, _norm(given, prologue), prologue.constant_weights)
    is_by_token = not (first.scheme.static or first.scheme.per_tensor or first.scheme.fp8)
    if (prologue.keeps_quantized or given.has("quantized")) and not is_by_token:
        raise ArgumentError("only int8 with a dynamic scale for each token can be shared")
    values = Array("x", (first.m, first.k), (first.values_stride, 1), dtype, FULL_ALIGNMENT)
    terms = [TermLayout("x_scale"), TermLayout("x_zero_point", dtype="int32")]
    # The GEMM follows `quantize`, its own or a sibling's, which waits for any write of the weights.
    call = dense_call(given, values, first.dtype, True, gate, terms[: 1 + first.scheme.asymmetric])
    return first, call._replace(activation=activation)


class _AfterQuantizing(DenseGemm):
    """It chooses as the GEMM alone does, from the same rows."""

    def __init__(self, first: QuantizeCall, keeps: bool, is_given: bool) -> None:
        """The quantised x may be kept for siblings, or be given by one."""
        self._first, self._is_shared, self._is_given = first, keeps or is_given, is_given

    def builds(self, call: Call, plan: Plan) -> Sequence[Build]:
        first = [] if self._is_given else [quantize.build(self._first)]
        return [*super().builds(call, plan), *first]

    def bind(self, machine: Machine, call: Call, plan: Plan) -> Bound:
        first, arrays = self._first, (*_MADE, *Operands._fields)
        gemm = super().bind(machine, call, plan)  # type: ignore[safe-super]
        launch_first = None if self._is_given else quantize.bind(machine.gpu, first, arrays)
        scales, ranges = first.m * first.values_stride, aligned(first.m * quantized_length(first.k))
        own_bytes = 0 if self._is_shared else ranges + quantize.RANGES_BYTES
        steps = _Steps(launch_first, gemm.launch, (scales, scales + 4 * first.m, ranges), own_bytes)
        return Bound(steps, own_bytes + gemm.scratch_bytes, isinstance(plan, KernelPlan))


class _Int8Linear(_AfterQuantizing, GemmDequant): ...


class _Fp8Linear(_AfterQuantizing, FloatGemm): ...


LINEAR: dict[str, Callable[[QuantizeCall, bool, bool], DenseGemm]] = {
    "int8": _Int8Linear,
    FP8: _Fp8Linear,
}


class _Steps(Untracked):
    """Scratch memory holds the values, scales, zero points and ranges, and then the GEMM's own.

    Where siblings share the first three, those are in the operand `quantized` instead.
    """

    launch_first: quantize.Launch | None
    launch_gemm: Callable[[int, Any, int], None]
    offsets: tuple[int, int, int]
    own_bytes: int

    def __call__(self, stream: int, at: Sequence[int], scratch: int) -> None:
        (scales, zero_points, ranges), values = self.offsets, at[_SHARED] or scratch
        given = (values, values + scales, values + zero_points, values + ranges, *at)
        if self.launch_first:
            self.launch_first(stream, given)
        # `_replace` would take a tenth of the whole call.
        self.launch_gemm(
            stream, tuple.__new__(Operands, _with_quantized(given)), scratch + self.own_bytes
        )
