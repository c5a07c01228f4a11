"""A whole linear layer, from floats to floats."""

import math
from collections.abc import Hashable
from functools import lru_cache
from typing import Any

from lttune.core.call import FULL_ALIGNMENT, Call, Operands
from lttune.core.layer import (
    FIELDS,
    NO_EPILOGUE,
    NO_PROLOGUE,
    Epilogue,
    KeptWeight,
    Prologue,
    Weight,
    layer_norm_shapes,
    parts_of,
)
from lttune.core.scheme import quantized_length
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
_PLACES = {name: place for place, name in enumerate(Operands._fields)}
_X, _W, _OUT, _W_SCALE = (_PLACES[name] for name in ("x", "w", "out", "w_scale"))
_NORM_WEIGHT, _NORM_BIAS, _NORMED = (_PLACES[n] for n in ("norm_weight", "norm_bias", "normed"))
_RESIDUAL, _SUMS, _QUANTIZED = (_PLACES[name] for name in ("residual", "sums", "quantized"))
# The quantising kernel reads these a piece at a time, so their alignment counts.
_FLOATS = "x", "norm_weight", "norm_bias", "residual"
# For each part, where its arrays are in it and among the operands.
_IN_WEIGHT, _IN_PROLOGUE, _IN_EPILOGUE, _IN_FIELDS = (
    [(field, _PLACES[name]) for field, name in enumerate(names) if name in _PLACES]
    for names in (Weight._fields, Prologue._fields, Epilogue._fields, FIELDS)
)


def _described(kind: ArrayKind, part: Any, arrays: Any, at: list[int]) -> tuple[Any, ...]:
    """The part with a layout in the place of each array. Their addresses go to `at`."""
    described = list(part)
    for field, place in arrays:
        if (array := part[field]) is not None:
            described[field], at[place] = kind.layout(array), kind.address(array)
    return tuple(described)


@lru_cache(maxsize=1024)
class _Form:
    """What equal weights share. It hashes faster than their description does."""

    def __init__(self, kind: ArrayKind, weight: tuple[Any, ...], offset: int) -> None:
        self.kind, self.weight, self.alignment_bytes = kind, weight, math.gcd(offset, 16)


def _description(kind: ArrayKind, weight: Any) -> tuple[_Form, list[int]]:
    at = [0] * len(_PLACES)
    found = _Form(kind, _described(kind, weight, _IN_WEIGHT, at), at[_W] % 16), at
    if type(weight) is KeptWeight:
        weight.description = found
    return found


def _most_rows(x: Layout) -> Layout | None:
    """The largest matrix of such rows, if they are evenly spaced and their elements adjacent.

    What is right for the most rows is right for any, so one check serves every M.
    """
    if not x[0]:
        raise ArgumentError("x must have at least 1 dimension")
    (*leading, k), (*strides, step), dtype, device = x
    count, row_stride = 1, k
    for size, stride in zip(reversed(leading), reversed(strides), strict=True):
        if size > 1 and count == 1:
            row_stride = stride
        elif size > 1 and stride != count * row_stride and 0 not in x[0]:
            return None
        count *= size
    matrix = (max(count, MAX_ROWS), k), (row_stride, 1), dtype, device
    return matrix if step == 1 or k == 1 or 0 in x[0] else None


@lru_cache(maxsize=1024)
def _layer_calls(
    form: _Form, x: Layout, offset: int, prologue: Prologue, epilogue: Any
) -> tuple[QuantizeCall, Call]:
    parts = Weight(*form.weight), prologue, Epilogue(*epilogue or ())
    fields = {name: value for part in parts for name, value in part._asdict().items()}
    layouts = {name: fields[name] for name in fields.keys() & _PLACES.keys()}
    operands = Operands(x=x, out=None, **layouts)
    floats_bytes = math.gcd(offset, 16)
    floats = dict.fromkeys(_FLOATS, floats_bytes)
    alignments = _ALIGNED._replace(w=form.alignment_bytes, **floats)
    return linear_calls(Arguments(form.kind, operands, alignments), *parts)


def _check_sizes(sizes: tuple[int, ...], prologue: Prologue) -> None:
    """What depends on x's leading dimensions."""
    allowed = {"residual": [sizes], "quantized": [(*sizes[:-1], quantized_length(sizes[-1]))]}
    if prologue.norm_centers:
        allowed |= dict.fromkeys(("norm_weight", "norm_bias"), layer_norm_shapes(sizes))
    for name, shapes in allowed.items():
        if (layout := getattr(prologue, name)) and layout[0] not in shapes:
            raise ArgumentError(f"{name} must be {list(shapes[-1])}, not {list(layout[0])}")


@kept_until_reload
def _prepare_linear(
    in_use: CacheInUse, form: _Form, x: Layout, offset: int, described: Any, epilogue: Any
) -> tuple[Any, ...] | None:
    """None if the rows of x or of the residual must be copied first."""
    (sizes, _, dtype, device), prologue = x, Prologue(*described or ())
    if (rows := _most_rows(x)) is None:
        return None
    _check_sizes(sizes := tuple(sizes), prologue)
    if residual := prologue.residual:
        prologue = prologue._replace(residual=_most_rows(residual))
        if prologue.residual is None:
            return None
    if is_given := prologue.quantized is not None:
        prologue = prologue._replace(quantized=rows)  # So that one check still serves every M.
    m, (first, call) = math.prod(sizes[:-1]), _layer_calls(form, rows, offset, prologue, epilogue)
    operation = LINEAR[call.dtype](QuantizeCall(m, *first[1:]), prologue.keeps_quantized, is_given)
    ready = Ready.of(driver.get_gpu(device), operation, Call(m, *call[1:]), in_use)

    def empty(length: int, dtype: Any = dtype) -> tuple[Any, ...]:
        return (shape := (*sizes[:-1], length)), dense_strides(shape), dtype

    more = [(_NORMED if prologue.keeps_norm else _SUMS, empty(call.k))] * prologue.returns_floats
    if prologue.keeps_quantized:
        more.append((_QUANTIZED, empty(quantized_length(call.k), form.kind.dtype("int8"))))
    return ready, empty(call.channels), tuple(more)


def _run(kind: ArrayKind, prepared: tuple[Any, ...], at: list[int]) -> Any:
    ready, output, more = prepared
    if not kind.is_current(ready.gpu.index):
        with kind.made_current(ready.gpu):
            return _run(kind, prepared, at)
    at[_OUT] = kind.address(results := kind.empty(*output))
    if more:
        results = (results,)
        for place, allocation in more:
            at[place] = kind.address(array := kind.empty(*allocation))
            results += (array,)
    launch(kind, ready, at)
    return results


def look_up(
    kind: ArrayKind,
    x: Any,
    weight: Weight,
    prologue: Prologue,
    epilogue: Epilogue,
    in_use: CacheInUse,
) -> tuple[tuple[Any, ...] | None, list[int]]:
    """What is prepared for the call, and its addresses. Layers of one shape share the first."""
    form, at = getattr(weight, "description", None) or _description(kind, weight)
    if at[_W] != (address := kind.address)(weight.w) or at[_W_SCALE] != address(weight.w_scale):
        form, at = _description(kind, weight)  # Its memory was exchanged behind its back.
    at = at.copy()
    first = None if prologue is NO_PROLOGUE else _described(kind, prologue, _IN_PROLOGUE, at)
    last = None if epilogue is NO_EPILOGUE else _described(kind, epilogue, _IN_EPILOGUE, at)
    at[_X] = address(x)
    offset = (at[_X] | at[_NORM_WEIGHT] | at[_NORM_BIAS] | at[_RESIDUAL]) % 16
    return _prepare_linear(in_use, form, kind.layout(x), offset, first, last), at


def linear(
    kind: ArrayKind,
    x: Any,
    weight: Weight,
    prologue: Prologue,
    epilogue: Epilogue,
    cache: str = "",
) -> Any:
    """`lttune.torch.linear.linear` on a GPU."""
    in_use = cache or cache_in_use(None)
    prepared, at = look_up(kind, x, weight, prologue, epilogue, in_use)
    if prepared is None:
        if prologue.residual is not None:
            prologue = prologue._replace(residual=prologue.residual.contiguous())
        return linear(kind, x.contiguous(), weight, prologue, epilogue, cache)
    return _run(kind, prepared, at)


@kept_until_reload
class _Keyed:
    """What the calls with one key share."""

    def __init__(self, _key: Hashable, _in_use: CacheInUse) -> None:
        self.arrays: list[tuple[int, int]] = []  # Each one's place in `FIELDS` and in the operands.
        self.prepared: dict[tuple[int, int], Any] = {}  # By the alignments of w and of the floats.


def linear_by_key(
    kind: ArrayKind, key: Hashable, x: Any, cache: str, values: tuple[Any, ...]
) -> Any:
    """The same, from the values of `FIELDS`. Calls with one `key` may differ only in addresses."""
    keyed = _Keyed(key, in_use := cache or cache_in_use(None))
    keyed.arrays = keyed.arrays or [pair for pair in _IN_FIELDS if values[pair[0]] is not None]
    address, at = kind.address, [0] * len(_PLACES)
    at[_X] = address(x)
    for field, place in keyed.arrays:
        at[place] = address(values[field])
    offsets = at[_W] % 16, (at[_X] | at[_NORM_WEIGHT] | at[_NORM_BIAS] | at[_RESIDUAL]) % 16
    if not (prepared := keyed.prepared.get(offsets)):
        prepared = keyed.prepared[offsets] = look_up(kind, x, *parts_of(values), in_use)[0]
    return _run(kind, prepared, at) if prepared else linear(kind, x, *parts_of(values), cache)
