"""The calls that start from floats: `quantize`, and a whole linear layer."""

import math
from functools import lru_cache
from itertools import starmap
from typing import Any, NamedTuple

from lttune.core.call import FULL_ALIGNMENT, Call, Operands
from lttune.cuda import driver
from lttune.cuda.arrays import ArrayKind, Layout, dense_strides, describe
from lttune.cuda.driver import Gpu
from lttune.errors import ArgumentError
from lttune.kernels import quantize as quantize_kernel
from lttune.kernels.quantize import QuantizeCall
from lttune.ops.arguments import MAX_ROWS, Arguments, number_bits
from lttune.ops.dense.linear import Linear, linear_calls, quantize_call
from lttune.runtime.caches import CacheInUse, cache_in_use, kept_until_reload
from lttune.runtime.launching import launch
from lttune.runtime.ready import Ready

_X_SCALE, _X_ZERO_POINT = map(Operands._fields.index, ("x_scale", "x_zero_point"))
_ALIGNED: Operands[int] = Operands._make([FULL_ALIGNMENT] * len(Operands._fields))
_AFTER_W_SUMS = (0,) * (len(Operands._fields) - Operands._fields.index("w_sums") - 1)


class _Quantizer(NamedTuple):
    gpu: Gpu
    results: int
    allocations: tuple[tuple[Any, ...], ...]  # Of the results, and then of any scratch memory.
    launch: quantize_kernel.Launch


@lru_cache(maxsize=2**14)
def _prepare_quantize(
    kind: ArrayKind, layouts: tuple[Any, ...], alignments: tuple[int, ...], *flags: bool
) -> _Quantizer:
    def operands(x: Any, x_scale: Any, x_zero_point: Any) -> Operands[Any]:
        return Operands(x, None, None, x_scale=x_scale, x_zero_point=x_zero_point)

    given = Arguments(kind, operands(*layouts), operands(*alignments))
    call, gpu = quantize_call(given, *flags), driver.get_gpu(given.device)
    outputs = [((call.m, call.values_stride), "int8"), ((call.m,), "float32")]
    if call.scheme.asymmetric or call.scheme.per_tensor:
        outputs += [((call.m,), "int32"), ((quantize_kernel.RANGES_BYTES,), "int8")]
    allocations = [(shape, dense_strides(shape), kind.dtype(dtype)) for shape, dtype in outputs]
    launch_kernel = quantize_kernel.bind(gpu, call) if call.m else lambda *_: None
    return _Quantizer(gpu, 2 + call.scheme.asymmetric, tuple(allocations), launch_kernel)


def quantize(
    x: Any,
    *,
    x_scale: Any = None,
    x_zero_point: Any = None,
    asymmetric: bool = False,
    per_tensor: bool = False,
    rotate: bool = False,
    pad: bool = False,
) -> tuple[Any, ...]:
    """Return int8 values [M, K] and float32 scales [M], for `gemm_dequant`'s x and x_scale.

    x is float16, bfloat16 or float32 [M, K]. A row's scale is its largest magnitude over 127, and
    its values are x / scale rounded to the nearest, ties to even. An all-zero row gives zeros and
    the scale 0. A row with NaN or infinity gives zeros and the scale NaN, so that its row of a
    product is NaN.

    `asymmetric` spreads a row's range over -128 to 127, and returns int32 zero points [M] third.
    `per_tensor` finds one range for all rows. `x_scale`, and `x_zero_point` if asymmetric, are
    static values to use instead; what lies beyond their range saturates. `rotate` first applies a
    Hadamard transform to each block of 64 inputs, which w must have had too. With `pad`, the
    values are a view whose rows start on 16 bytes, which spares the GEMM a copy where K is odd.
    """
    flags = bool(pad), bool(per_tensor), bool(asymmetric or x_zero_point is not None), bool(rotate)
    kind, layouts, alignments, (x_at, scale, zero_point) = describe((x, x_scale, x_zero_point))
    gpu, count, allocations, launch_kernel = _prepare_quantize(kind, layouts, alignments, *flags)
    if not kind.is_current(gpu.index):
        with kind.made_current(gpu):
            options = dict(zip(("pad", "per_tensor", "asymmetric", "rotate"), flags, strict=True))
            return quantize(x, x_scale=x_scale, x_zero_point=x_zero_point, **options)
    if x_scale is not None and isinstance(layouts[1], type):
        scale = number_bits(_X_SCALE, x_scale)
    if x_zero_point is not None and isinstance(layouts[2], type):
        zero_point = number_bits(_X_ZERO_POINT, x_zero_point)
    arrays = (*starmap(kind.empty, allocations),)
    to = (*map(kind.address, arrays), 0, 0)[:4]
    launch_kernel(kind.stream(gpu.index), (x_at, *to, scale, zero_point))
    return (arrays[0][:, : x.shape[1]], *arrays[1:count]) if pad else arrays[:count]


def _rows(x: Layout) -> tuple[int, int] | None:
    """Their count and their stride, if they are evenly spaced and their elements adjacent."""
    if not x[0]:
        raise ArgumentError("x must have at least 1 dimension")
    (*leading, k), (*strides, step), _, _ = x
    count, row_stride = 1, k
    for size, stride in zip(reversed(leading), reversed(strides), strict=True):
        if size > 1 and count == 1:
            row_stride = stride
        elif size > 1 and stride != count * row_stride and 0 not in x[0]:
            return None
        count *= size
    return (count, row_stride) if step == 1 or k == 1 or 0 in x[0] else None


@lru_cache(maxsize=1024)
def _layer_calls(kind: ArrayKind, x: Layout, *rest: Any) -> tuple[QuantizeCall, Call]:
    per_tensor, rotate, x_offset, w_offset, w, *terms = rest
    alignments = Operands(math.gcd(x_offset, 16), math.gcd(w_offset, 16), *_ALIGNED[2:])
    return linear_calls(
        Arguments(kind, Operands(x, w, None, *terms), alignments), per_tensor, rotate
    )


@kept_until_reload
def _prepare_linear(
    kind: ArrayKind, in_use: CacheInUse, x: Layout, *rest: Any
) -> tuple[Ready, tuple[Any, ...]] | None:
    if (rows := _rows(x)) is None:
        return None
    (m, stride), (sizes, _, dtype, device) = rows, x
    # What is right for the most rows is right for any, so one check serves every M.
    most_rows = (max(m, MAX_ROWS), sizes[-1]), (stride, 1), dtype, device
    first, call = _layer_calls(kind, most_rows, *rest)
    operation, shape = Linear(QuantizeCall(m, *first[1:])), (*sizes[:-1], call.n)
    ready = Ready(driver.get_gpu(device), operation, Call(m, *call[1:]), in_use)
    return ready, (shape, dense_strides(shape), dtype)


def linear(kind: ArrayKind, given: tuple[Any, ...]) -> Any:
    """`lttune.torch.linear.int8_linear` on a GPU, with its arguments. Layers of one shape share
    what is prepared.

    An eager model's speed is the host's, so this has one lookup and no loop.
    """
    x, w, w_scale, bias, cache, x_scale, x_zero_point, w_sums, per_tensor, rotate = given
    layout, address = kind.layout, kind.address
    x_at, w_at = address(x), address(w)
    prepared = _prepare_linear(
        kind,
        cache or cache_in_use(None),
        layout(x),
        per_tensor,
        rotate,
        x_at % 16,
        w_at % 16,
        layout(w),
        layout(w_scale),
        None if x_scale is None else layout(x_scale),
        None if bias is None else layout(bias),
        None if x_zero_point is None else layout(x_zero_point),
        None if w_sums is None else layout(w_sums),
    )
    if prepared is None:
        return linear(kind, (x.contiguous(), *given[1:]))
    ready, output = prepared
    if not kind.is_current(ready.gpu.index):
        with kind.made_current(ready.gpu):
            return linear(kind, given)
    out = kind.empty(*output)
    at = (
        x_at,
        w_at,
        address(out),
        address(w_scale),
        0 if x_scale is None else address(x_scale),
        0 if bias is None else address(bias),
        0 if x_zero_point is None else address(x_zero_point),
        0 if w_sums is None else address(w_sums),
    )
    launch(kind, ready, tuple.__new__(Operands, at + _AFTER_W_SUMS))
    return out
