"""A linear layer: quantise the activations into scratch memory, then multiply."""

from collections.abc import Sequence
from operator import itemgetter

from lttune.core.call import FULL_ALIGNMENT, Call, Operands, TermLayout
from lttune.core.dtypes import FP8
from lttune.core.layer import Epilogue, Prologue, Weight
from lttune.core.plan import Plan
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

# From (values, scales, zero points, *operands), the operands with those three in their places.
_QUANTIZED = ("x", "x_scale", "x_zero_point")
_with_quantized = itemgetter(*map((*_QUANTIZED, *Operands._fields).index, Operands._fields))
_OF_QUANTIZING = (*_QUANTIZED, "norm_weight", "normed", "residual", "sums")
_of_quantizing = itemgetter(*map(Operands._fields.index, _OF_QUANTIZING))


def linear_calls(
    given: Arguments, weight: Weight, prologue: Prologue, epilogue: Epilogue
) -> tuple[QuantizeCall, Call]:
    """The parts give the options, and `given` the arrays."""
    dtype, gate, norm = given.array("w", ("int8", FP8)).dtype, epilogue.gate, None
    if gate and dtype == FP8:
        raise ArgumentError("a gate needs int8 weights")
    if given.has("norm_weight"):
        norm = Norm(prologue.norm_eps, prologue.norm_adds_one, given.has("normed"))
    if given.has("residual") and (norm is None or norm.is_kept):
        raise ArgumentError("a residual needs a norm, whose floats are not kept")
    scheme = weight.per_tensor, given.has("w_sums"), weight.rotation, dtype
    first = quantize_call(given, True, *scheme, norm, prologue.constant_weights)
    values = Array("x", (first.m, first.k), (first.values_stride, 1), dtype, FULL_ALIGNMENT)
    terms = [TermLayout("x_scale"), TermLayout("x_zero_point", dtype="int32")]
    # The kernel just before is always `quantize`, which starts after any write of the weights.
    call = dense_call(given, values, first.dtype, True, gate, terms[: 1 + first.scheme.asymmetric])
    return first, call


class _AfterQuantizing(DenseGemm):
    """It chooses as the GEMM alone does, from the same rows."""

    def __init__(self, first: QuantizeCall) -> None:
        self._first = first

    def builds(self, call: Call, plan: Plan) -> Sequence[Build]:
        return [*super().builds(call, plan), quantize.build(self._first)]

    def bind(self, machine: Machine, call: Call, plan: Plan) -> Bound:
        first = self._first
        gemm = super().bind(machine, call, plan)  # type: ignore[safe-super]
        launch_first = quantize.bind(machine.gpu, first, _Steps.ARRAYS)
        steps = _Steps(launch_first, gemm, first.m * first.values_stride, 4 * first.m)
        return Bound(steps.launch, steps.own_bytes + gemm.scratch_bytes)


class _Int8Linear(_AfterQuantizing, GemmDequant): ...


class _Fp8Linear(_AfterQuantizing, FloatGemm): ...


LINEAR = {"int8": _Int8Linear, FP8: _Fp8Linear}


class _Steps:
    """Scratch memory holds the values, scales, zero points and ranges, and then the GEMM's own."""

    __slots__ = ("_gemm", "_offsets", "_quantize", "own_bytes")
    ARRAYS = (*_OF_QUANTIZING, "values", "scales", "zero_points", "ranges")

    def __init__(self, first: quantize.Launch, gemm: Bound, values: int, vector: int) -> None:
        self._quantize, self._gemm = first, gemm.launch
        self._offsets = (
            (scales := aligned(values)),
            scales + aligned(vector),
            scales + 2 * aligned(vector),
        )
        self.own_bytes = self._offsets[-1] + quantize.RANGES_BYTES

    def launch(self, stream: int, at: Operands[int], values: int) -> None:
        scales, zero_points, ranges = self._offsets
        made = values, values + scales, values + zero_points
        self._quantize(stream, (*_of_quantizing(at), *made, values + ranges))
        # `_replace` would take a tenth of the whole call.
        quantized = tuple.__new__(Operands, _with_quantized(made + at))
        self._gemm(stream, quantized, values + self.own_bytes)
