"""A linear layer: quantise the activations into scratch memory, then gemm_dequant."""

from collections.abc import Sequence
from operator import itemgetter

from lttune.core.call import FULL_ALIGNMENT, Call, Operands, TermLayout
from lttune.core.dtypes import DEQUANT_DTYPES
from lttune.core.plan import Plan
from lttune.core.scheme import Scheme, padded_length
from lttune.cuda.machine import Machine
from lttune.cuda.nvrtc import Build
from lttune.errors import ArgumentError
from lttune.kernels import quantize
from lttune.kernels.binding import Bound, aligned
from lttune.kernels.quantize import QuantizeCall
from lttune.ops.arguments import Arguments, Array
from lttune.ops.dense.arguments import dense_call
from lttune.ops.dense.gemm_dequant import GemmDequant

# From (values, scales, zero points, *operands), the operands with those three in their places.
_QUANTIZED = ("x", "x_scale", "x_zero_point")
_with_quantized = itemgetter(*map((*_QUANTIZED, *Operands._fields).index, Operands._fields))


def quantize_call(
    given: Arguments, pad: bool, per_tensor: bool, asymmetric: bool, rotate: bool
) -> QuantizeCall:
    """`given` has x and, if they are static, x_scale and x_zero_point."""
    x, is_static = given.matrix("x", DEQUANT_DTYPES), given.has("x_scale")
    if given.has("x_zero_point") != (is_static and asymmetric):
        raise ArgumentError("x_zero_point must be given with x_scale if asymmetric, and only then")
    (m, k), scheme = x.shape, Scheme(is_static, per_tensor and not is_static, asymmetric, rotate)
    terms = given.terms(m, 0, "", names=("x_scale", "x_zero_point")) if is_static else ()
    values_stride = padded_length(k) if pad else k
    return QuantizeCall(
        m, k, x.dtype, x.strides[0], x.alignment_bytes, values_stride, scheme, terms
    )


def linear_calls(given: Arguments, per_tensor: bool, rotate: bool) -> tuple[QuantizeCall, Call]:
    """w_sums makes the activations asymmetric, and x_scale makes them static."""
    first = quantize_call(given, True, per_tensor, given.has("w_sums"), rotate)
    values = Array("x", (first.m, first.k), (first.values_stride, 1), "int8", FULL_ALIGNMENT)
    terms = [TermLayout("x_scale"), TermLayout("x_zero_point", dtype="int32")]
    # The kernel just before is always `quantize`, which starts after any write of the weights.
    call = dense_call(given, values, first.dtype, True, terms[: 1 + first.scheme.asymmetric])
    return first, call


class Linear(GemmDequant):
    """It chooses as gemm_dequant does, from the same rows."""

    def __init__(self, first: QuantizeCall) -> None:
        self._first = first

    def builds(self, call: Call, plan: Plan) -> Sequence[Build]:
        return [*super().builds(call, plan), quantize.build(self._first)]

    def bind(self, machine: Machine, call: Call, plan: Plan) -> Bound:
        first = self._first
        gemm, values_bytes = super().bind(machine, call, plan), first.m * first.values_stride
        steps = _Steps(quantize.bind(machine.gpu, first), gemm, values_bytes, 4 * first.m)
        return Bound(steps.launch, steps.own_bytes + gemm.scratch_bytes)


class _Steps:
    """Scratch memory holds the values, scales, zero points and ranges, and then the GEMM's own."""

    __slots__ = ("_gemm", "_offsets", "_quantize", "own_bytes")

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
        scales, zero_points = values + scales, values + zero_points
        self._quantize(
            stream,
            (at.x, values, scales, zero_points, values + ranges, at.x_scale, at.x_zero_point),
        )
        # `_replace` would take a tenth of the whole call.
        made = values, scales, zero_points
        quantized = tuple.__new__(Operands, _with_quantized(made + at))
        self._gemm(stream, quantized, values + self.own_bytes)
