"""The launch of cuda_src/operands/quantize.cu."""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

from lttune.core.call import TermLayout, for_any_m
from lttune.core.dtypes import ITEM_BYTES
from lttune.core.scheme import Scheme
from lttune.cuda.driver import Gpu
from lttune.cuda.functions import Function
from lttune.cuda.nvrtc import Build
from lttune.kernels.binding import term_fields

_PIECE, _HELD, _MAX_THREADS = 8, 4, 1024  # As in rounding.cuh.
_STATIC_TERMS = ("x_scale", "x_zero_point")
_LATE = ("x", "values", "scales", "zero_points", "ranges", "x_scale.data", "x_zero_point.data")
_MAX_RANGES = 256
# The scratch memory of a range for the whole tensor.
RANGES_BYTES = 8 * _MAX_RANGES

# It takes a stream, and the addresses that _LATE names.
Launch = Callable[[int, tuple[int, ...]], None]


class QuantizeCall(NamedTuple):
    """From floats [M, K] to int8 [M, K]. Strides count the elements from row to row."""

    m: int
    k: int
    dtype: str
    x_stride: int
    x_alignment_bytes: int
    values_stride: int
    scheme: Scheme = Scheme()
    terms: tuple[TermLayout, ...] = ()  # The static scale and zero point.


@for_any_m
def build(call: QuantizeCall) -> Build:
    item_bytes = ITEM_BYTES[call.dtype]
    row_bytes = call.k * item_bytes, call.x_stride * item_bytes
    return Build.of(
        "operands/quantize",
        in_dtype=call.dtype,
        width=math.gcd(16, call.x_alignment_bytes, *row_bytes) // item_bytes,
        whole_pieces=int(not call.values_stride % _PIECE),
        **{name: int(flag) for name, flag in call.scheme._asdict().items()},
    )


@lru_cache(maxsize=16)  # A model's layers meet each new M together, and most share their K.
def bind(gpu: Gpu, call: QuantizeCall) -> Launch:
    # A few rows end sooner on many threads each; many rows need more loads in flight instead.
    per_warp = 32 * _PIECE * (1 if call.m <= gpu.sm_count else _HELD)
    threads = min(_MAX_THREADS, 32 * max(1, math.ceil(call.k / per_warp)))
    function = Function(gpu, build(call), threads, dependent=True)
    range_count = min(call.m, _MAX_RANGES)
    fields = term_fields(_STATIC_TERMS, call.terms) | {
        "x_stride": call.x_stride,
        "values_stride": call.values_stride,
        "m": call.m,
        "k": call.k,
        "range_count": range_count,
    }
    quantize = function.launcher(call.m, _LATE, fields)
    if not call.scheme.per_tensor:
        return quantize
    find_ranges = function._replace(name="find_ranges").launcher(range_count, _LATE, fields)

    def launch(stream: int, addresses: tuple[int, ...]) -> None:
        find_ranges(stream, addresses)
        quantize(stream, addresses)

    return launch
