"""Packing a kernel's one argument, a struct, by the names of its fields.

The layout is read from the kernel's own source, so the two sides cannot drift apart: a field that
is left out, or that does not exist, is an error.
"""

import itertools
import re
import struct
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache
from operator import itemgetter
from typing import Any, NamedTuple

from lttune.core.resources import data_folder

_CODES = {"int": "i", "Dtype": "i", "int64_t": "q", "uint64_t": "Q", "uint8_t": "s"}
_CODES |= {"float": "f", "double": "d"}


class Field(NamedTuple):
    path: str  # Such as `.gemm.bias.stride`.
    offset: int
    code: str  # Python's struct format.


class Layout(NamedTuple):
    fields: tuple[Field, ...]
    size_bytes: int
    alignment_bytes: int


@cache
def _source(file: str) -> str:
    """A file of cuda_src/ and all that it includes, without comments."""
    text = re.sub(r"//.*", "", (data_folder("cuda_src") / file).read_text("utf-8"))
    return re.sub(r'#include "(.*)"', lambda match: _source(match[1]), text)


def _members(source: str, body: str) -> Iterator[tuple[str, Layout]]:
    for kind, names in re.findall(r"(?:const )?(\w+)([^;]+);", body):
        for star, name, length in re.findall(r"(\*?) *(\w+)(?:\[(\d+)\])?", names):
            if code := "Q" if star else _CODES.get(kind):
                field = Field("", 0, length + code)
                yield name, Layout((field,), struct.calcsize(field.code), struct.calcsize(code))
            else:
                yield name, _layout(source, kind)


def _layout(source: str, name: str) -> Layout:
    """The struct's fields must come before its methods."""
    pattern = rf"struct (?:alignas\((\d+)\) )?{name} {{(.*?)(?:__device__|}})"
    ((aligned, body),) = set(re.findall(pattern, source, re.DOTALL))
    fields, size, alignment = [], 0, int(aligned or 1)
    for member, inner in _members(source, body):
        size += -size % inner.alignment_bytes
        fields += [Field(f".{member}{f.path}", size + f.offset, f.code) for f in inner.fields]
        size, alignment = size + inner.size_bytes, max(alignment, inner.alignment_bytes)
    return Layout(tuple(fields), size + -size % alignment, alignment)


@cache
def argument_of(file: str, kernel: str) -> tuple[str, Layout]:
    """The name and the layout of the struct that a kernel takes."""
    (name,) = re.findall(rf"\b{kernel}\(const (?:__grid_constant__ )?(\w+) \w+\)", _source(file))
    return name, _layout(_source(file), name)


_Picker = Callable[[Any], tuple[Any, ...]]


class Packer(NamedTuple):
    """A struct's bytes are `pack(*pick(pieces + late))`, where `pieces` hold the fixed fields."""

    pack: Callable[..., bytes]
    pick: _Picker


class _Formats(NamedTuple):
    fixed: struct.Struct  # It leaves the late fields zero.
    pick_fixed: _Picker
    pieces: struct.Struct  # It cuts the late fields out.
    packer: Packer


def _picker(keys: Sequence[Any]) -> _Picker:
    return itemgetter(*keys) if len(keys) > 1 else lambda given: tuple(given[key] for key in keys)


def _named(kernel: str, layout: Layout, names: Iterable[str]) -> dict[str, Field]:
    """Every field under the one of `names` that its path ends with, in the struct's order."""
    found, unused = {}, list(dict.fromkeys(names))
    for field in layout.fields:
        if not (name := next((n for n in unused if field.path.endswith(f".{n}")), "")):
            raise TypeError(f"{kernel} gets no value for its field {field.path[1:]}")
        unused.remove(name)
        found[name] = field
    if unused:
        raise TypeError(f"{kernel} lacks {unused}")
    return found


@cache
def _formats(file: str, kernel: str, late: tuple[str, ...], fixed: tuple[str, ...]) -> _Formats:
    _, layout = argument_of(file, kernel)
    fields = _named(kernel, layout, filter(None, (*late, *fixed)))
    early = {name: field for name, field in fields.items() if name in fixed}
    fixed_format, at = "=", 0
    for _, offset, code in early.values():
        fixed_format, at = f"{fixed_format}{offset - at}x{code}", offset + struct.calcsize(code)
    fixed_format += f"{layout.size_bytes - at}x"

    # Each part's format, and its late field's name or, for a piece, its number.
    parts: list[tuple[str, str | int]] = []
    at, numbers = 0, itertools.count()
    for name, (_, offset, code) in (*fields.items(), ("", ("", layout.size_bytes, ""))):
        if name not in early:
            parts += [(f"{offset - at}s", next(numbers))] if offset > at else []
            parts += [(code, name)] if name else []
            at = offset + struct.calcsize(code)
    count = next(numbers)
    places = [count + late.index(key) if isinstance(key, str) else key for _, key in parts]
    pieces = (f"{struct.calcsize(c)}x" if isinstance(key, str) else c for c, key in parts)
    whole = struct.Struct("=" + "".join(code for code, _ in parts))
    return _Formats(
        struct.Struct(fixed_format),
        _picker(list(early)),
        struct.Struct("=" + "".join(pieces)),
        Packer(whole.pack, _picker(places)),
    )


def template(
    file: str, kernel: str, late: tuple[str, ...], fixed: Mapping[str, Any]
) -> tuple[Packer, tuple[bytes, ...]]:
    """The struct's packer and its pieces. A field that is both `late` and `fixed` is fixed.

    A field is named by the end of its path, such as `m` or `bias.stride`. A late value without a
    name is passed over.
    """
    early, pick, pieces, packer = _formats(file, kernel, late, tuple(fixed))
    return packer, pieces.unpack(early.pack(*pick(fixed)))
