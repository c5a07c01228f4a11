"""The launch of cuda_src/operands/quantize.cu."""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

from lttune.core.call import TermLayout, for_any_m
from lttune.core.dtypes import ITEM_BYTES
from lttune.core.scheme import WIDE_ROTATION, Scheme
from lttune.cuda.driver import Gpu
from lttune.cuda.functions import FIRST_ARCH_WITH_CLUSTERS, Function
from lttune.cuda.nvrtc import Build
from lttune.kernels.binding import term_fields

PIECE, _MOST_HELD = 8, 4  # As in pieces.cuh and quantize.cu.
_PREFETCH_BYTES_PER_SM = 32 * 1024  # Three times as much is slower than none.
_STATIC_TERMS = ("x_scale", "x_zero_point")
_MAX_RANGES = 256
# The scratch memory of a range for the whole tensor.
RANGES_BYTES = 8 * _MAX_RANGES

# It takes a stream, and the addresses of the arrays that it was bound for.
Launch = Callable[[int, tuple[int, ...]], None]


class Norm(NamedTuple):
    """An RMSNorm or, if it `centers`, a LayerNorm."""

    eps: float
    adds_one: bool = False  # To its weight.
    is_kept: bool = False  # Its floats are stored too, in the place of the residual's sum.
    centers: bool = False
    samples: int = 1  # They share out the tokens, and each has a row of the weight and the bias.
    weight_stride: int = 0
    bias_stride: int | None = None  # If it has one.


class QuantizeCall(NamedTuple):
    """From floats [M, K] to 8 bits. Strides count the elements from row to row."""

    m: int
    k: int
    dtype: str
    x_stride: int
    alignment_bytes: int  # Of all the floats.
    values_stride: int
    scheme: Scheme = Scheme()
    terms: tuple[TermLayout, ...] = ()  # The static scale and zero point.
    constant_weights: bool = False  # Those of the GEMM that follows.
    norm: Norm | None = None  # If one comes first.
    residual_stride: int | None = None  # If a residual is added before that.


def load_width(dtype: str, alignment_bytes: int, *sizes: int) -> int:
    """The most elements that a thread can move at once, in rows of these lengths and strides."""
    return math.gcd(math.gcd(16, alignment_bytes) // ITEM_BYTES[dtype], *sizes)


def _max_threads(call: QuantizeCall) -> int:
    """With 1,024, a norm and a wide rotation would not fit in a thread's registers."""
    if call.norm and call.norm.centers:
        return 512
    return 768 if call.norm and call.scheme.rotation == WIDE_ROTATION else 1024


@for_any_m
def build(call: QuantizeCall) -> Build:
    norm = call.norm or Norm(0)
    strides = call.x_stride, call.residual_stride or 0, norm.weight_stride, norm.bias_stride or 0
    return Build.of(
        "operands/quantize",
        in_dtype=call.dtype,
        width=load_width(call.dtype, call.alignment_bytes, call.k, *strides),
        norm=int(call.norm is not None),
        centers=int(norm.centers),
        norm_bias=int(norm.bias_stride is not None),
        norm_adds_one=int(norm.adds_one),
        keeps_norm=int(norm.is_kept),
        residual=int(call.residual_stride is not None),
        whole_pieces=int(not call.values_stride % PIECE),
        whole_blocks=int(not call.k % (call.scheme.rotation or 1) and call.k > 0),
        max_threads=_max_threads(call),
        long_rows=int(call.k > _max_threads(call) * _MOST_HELD * PIECE),
        **{name: int(flag) for name, flag in call.scheme._asdict().items()},
    )


def outputs(call: QuantizeCall) -> dict[str, tuple[tuple[int, ...], str]]:
    """The shape and the dtype of each array that the call writes. `ranges` is scratch memory."""
    m, scheme = call.m, call.scheme
    found = {"values": ((m, call.values_stride), scheme.dtype), "scales": ((m,), "float32")}
    if scheme.asymmetric:
        found["zero_points"] = (m,), "int32"
    if call.residual_stride is not None:
        found["sums"] = (m, call.k), call.dtype
    if scheme.per_tensor:
        found["ranges"] = (RANGES_BYTES,), "int8"
    return found


def _threads(gpu: Gpu, call: QuantizeCall) -> int:
    """A few rows end sooner on many threads each; many rows need more loads in flight instead."""
    one_piece_each, two_each, four_each = [
        min(_max_threads(call), 32 * max(1, math.ceil(call.k / (32 * PIECE * held))))
        for held in (1, 2, _MOST_HELD)
    ]
    if call.scheme.rotation == WIDE_ROTATION:  # A warp must hold a whole block.
        return four_each
    rows_per_sm = math.ceil(call.m / gpu.sm_count)
    if rows_per_sm <= 1:
        return one_piece_each
    # Blocks that start early crowd onto the first SMs to come free, and larger ones spread out.
    # That pays up to this many threads an SM, as measured on an H100.
    are_few = rows_per_sm * two_each <= (1024 if call.scheme.rotation else 768)
    return two_each if are_few or call.norm else four_each


def _reserved_bytes(gpu: Gpu, call: QuantizeCall) -> int:
    """A wide rotation's blocks cannot be made larger, so unused shared memory spreads them out."""
    rows_per_sm = math.ceil(call.m / gpu.sm_count)
    start_early = gpu.arch >= FIRST_ARCH_WITH_CLUSTERS
    would_crowd = start_early and call.scheme.rotation == WIDE_ROTATION and 1 < rows_per_sm <= 4
    return gpu.shared_bytes // (rows_per_sm + 2) if would_crowd else 0


def _rows_ahead(gpu: Gpu, call: QuantizeCall) -> int:
    row_bytes = call.k * ITEM_BYTES[call.dtype] * (1 if call.residual_stride is None else 2)
    return gpu.sm_count * max(1, _PREFETCH_BYTES_PER_SM // max(1, row_bytes))


@for_any_m
def _addresses(
    call: QuantizeCall, arrays: tuple[str, ...]
) -> tuple[tuple[str, ...], dict[str, Any]]:
    """The field that each array fills, if any, and the fields of those that the call lacks."""
    norm, has_residual = call.norm or Norm(0), call.residual_stride is not None
    has = dict.fromkeys(("x", "values", "scales"), True) | {
        "norm_weight": call.norm is not None,
        "norm_bias": norm.bias_stride is not None,
        "residual": has_residual,
        "sums": has_residual,
        "normed": norm.is_kept,
        "zero_points": call.scheme.asymmetric,
        "ranges": call.scheme.per_tensor,
    }
    fields = {name: name for name in has} | {name: f"{name}.data" for name in _STATIC_TERMS}
    absent = {name: 0 for name, is_there in has.items() if not is_there}
    return tuple(fields.get(name, "") for name in arrays), absent | term_fields(
        _STATIC_TERMS, call.terms
    )


@lru_cache(maxsize=16)  # A model's layers meet each new M together, and most share their K.
def bind(gpu: Gpu, call: QuantizeCall, arrays: tuple[str, ...]) -> Launch:
    """`arrays` names those whose addresses each launch gives, of which the kernel picks its own."""
    block = _threads(gpu, call), _reserved_bytes(gpu, call)
    function = Function(gpu, build(call), *block, dependent=True)
    range_count, norm = min(call.m, _MAX_RANGES), call.norm or Norm(0)
    late, absent = _addresses(call, arrays)
    fields = absent | {
        "x_stride": call.x_stride,
        "residual_stride": call.residual_stride or 0,
        "values_stride": call.values_stride,
        "m": call.m,
        "k": call.k,
        "range_count": range_count,
        "constant_weights": call.constant_weights,
        "norm_eps": norm.eps,
        "sample_tokens": call.m // norm.samples,
        "norm_weight_stride": norm.weight_stride,
        "norm_bias_stride": norm.bias_stride or 0,
        "rows_ahead": _rows_ahead(gpu, call),
    }
    quantize = function.launcher(call.m, late, fields)
    if not call.scheme.per_tensor:
        return quantize
    find_ranges = function._replace(name="find_ranges").launcher(range_count, late, fields)

    def launch(stream: int, addresses: tuple[int, ...]) -> None:
        find_ranges(stream, addresses)
        quantize(stream, addresses)

    return launch
