"""A whole linear layer, from floats to floats."""

import math
from functools import lru_cache
from operator import itemgetter
from typing import Any

from lttune.core.call import FULL_ALIGNMENT, Call, Operands
from lttune.core.layer import FIELDS, OPTIONS, Epilogue, Prologue, Weight, parts_of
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
_X, _W, _OUT, _NORM_WEIGHT = map(Operands._fields.index, ("x", "w", "out", "norm_weight"))
_NO_LAYOUTS: list[Layout | None] = [None] * len(Operands._fields)
_NO_ADDRESSES = [0] * len(Operands._fields)

# These pick from all that a call gives, which ends with a None for whatever it does not.
_GIVEN = (*FIELDS, "x", "normed")
_arrays = itemgetter(*(_GIVEN.index(name) if name in _GIVEN else -1 for name in Operands._fields))
_options = itemgetter(*(place if name in OPTIONS else -1 for place, name in enumerate(FIELDS)))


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
def _layer_calls(
    kind: ArrayKind, options: tuple[Any, ...], floats_offset: int, w_offset: int, *layouts: Any
) -> tuple[QuantizeCall, Call]:
    floats_bytes, w_bytes = math.gcd(floats_offset, 16), math.gcd(w_offset, 16)
    alignments = _ALIGNED._replace(x=floats_bytes, w=w_bytes, norm_weight=floats_bytes)
    given = Arguments(kind, Operands(*layouts), alignments)
    return linear_calls(given, *parts_of(options))


@kept_until_reload
def _prepare_linear(
    kind: ArrayKind,
    in_use: CacheInUse,
    options: tuple[Any, ...],
    floats_offset: int,
    w_offset: int,
    x: Layout,
    *layouts: Layout | None,
) -> tuple[Ready, tuple[Any, ...]] | None:
    if (rows := _rows(x)) is None:
        return None
    (m, stride), (sizes, _, dtype, device) = rows, x
    # What is right for the most rows is right for any, so one check serves every M.
    most_rows = (max(m, MAX_ROWS), sizes[-1]), (stride, 1), dtype, device
    first, call = _layer_calls(kind, options, floats_offset, w_offset, most_rows, *layouts)
    operation, shape = LINEAR[call.dtype](QuantizeCall(m, *first[1:])), (*sizes[:-1], call.channels)
    ready = Ready(driver.get_gpu(device), operation, Call(m, *call[1:]), in_use)
    return ready, (shape, dense_strides(shape), dtype)


def linear(
    kind: ArrayKind,
    x: Any,
    weight: Weight,
    prologue: Prologue,
    epilogue: Epilogue,
    cache: str = "",
    normed: Any = None,
) -> Any:
    """`lttune.torch.linear.linear` on a GPU.

    Layers of one shape share what is prepared. An eager model's speed is the host's, so this has
    one lookup.
    """
    given = (*weight, *prologue, *epilogue, x, normed, None)
    arrays, layouts, at = _arrays(given), _NO_LAYOUTS.copy(), _NO_ADDRESSES.copy()
    layout, address, place = kind.layout, kind.address, 0
    for array in arrays:
        if array is not None:
            layouts[place], at[place] = layout(array), address(array)
        place += 1  # noqa: SIM113  # `enumerate` is slower.
    prepared = _prepare_linear(
        kind,
        cache or cache_in_use(None),
        _options(given),
        (at[_X] | at[_NORM_WEIGHT]) % 16,
        at[_W] % 16,
        *layouts,
    )
    if prepared is None:
        return linear(kind, x.contiguous(), weight, prologue, epilogue, cache, normed)
    ready, output = prepared
    if not kind.is_current(ready.gpu.index):
        with kind.made_current(ready.gpu):
            return linear(kind, x, weight, prologue, epilogue, cache, normed)
    at[_OUT] = address(out := kind.empty(*output))
    launch(kind, ready, tuple.__new__(Operands, at))
    return out
