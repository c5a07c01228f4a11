"""A whole linear layer, from floats to floats."""

import math
from functools import lru_cache
from typing import Any

from lttune.core.call import FULL_ALIGNMENT, Call, Operands
from lttune.cuda import driver
from lttune.cuda.arrays import ArrayKind, Layout, dense_strides
from lttune.errors import ArgumentError
from lttune.kernels.quantize import QuantizeCall
from lttune.ops.arguments import MAX_ROWS, Arguments
from lttune.ops.dense.linear import LINEAR, linear_calls
from lttune.runtime.caches import CacheInUse, cache_in_use, kept_until_reload
from lttune.runtime.launching import launch
from lttune.runtime.ready import Ready

_ALIGNED: Operands[int] = Operands._make([FULL_ALIGNMENT] * len(Operands._fields))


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
    options, x_offset, w_offset, w, *terms, norm_weight = rest
    layouts = Operands(x, w, None, *terms)._replace(norm_weight=norm_weight)
    floats_bytes, w_bytes = math.gcd(x_offset, 16), math.gcd(w_offset, 16)
    alignments = _ALIGNED._replace(x=floats_bytes, w=w_bytes, norm_weight=floats_bytes)
    return linear_calls(Arguments(kind, layouts, alignments), *options)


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
    operation, shape = LINEAR[call.dtype](QuantizeCall(m, *first[1:])), (*sizes[:-1], call.channels)
    ready = Ready(driver.get_gpu(device), operation, Call(m, *call[1:]), in_use)
    return ready, (shape, dense_strides(shape), dtype)


def linear(kind: ArrayKind, given: tuple[Any, ...]) -> Any:
    """`lttune.torch.linear.int8_linear` on a GPU, given all its arguments.

    Layers of one shape share what is prepared. An eager model's speed is the host's, so this has
    one lookup and no loop.
    """
    x, w, w_scale, bias, cache, x_scale, x_zero_point, w_sums = given[:8]
    per_tensor, rotate, gate, norm_weight, norm_eps = given[8:]
    layout, address = kind.layout, kind.address
    x_at, w_at, norm_at = address(x), address(w), 0 if norm_weight is None else address(norm_weight)
    prepared = _prepare_linear(
        kind,
        cache or cache_in_use(None),
        layout(x),
        (per_tensor, rotate, gate, norm_eps),
        (x_at | norm_at) % 16,
        w_at % 16,
        layout(w),
        layout(w_scale),
        None if x_scale is None else layout(x_scale),
        None if bias is None else layout(bias),
        None if x_zero_point is None else layout(x_zero_point),
        None if w_sums is None else layout(w_sums),
        None if norm_weight is None else layout(norm_weight),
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
        0,
        0,
        norm_at,
    )
    launch(kind, ready, tuple.__new__(Operands, at))
    return out
