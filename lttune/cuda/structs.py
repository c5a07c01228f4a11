"""Packing a kernel's one argument, a struct, by the names of its fields.

The layout is read from the kernel's own source, so the two sides cannot drift apart: a field that
is left out, or that does not exist, is an error.
"""

import re
import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from operator import itemgetter
from typing import Any, NamedTuple

from lttune.core.resources import data_folder

_CODES = {"int": "i", "Dtype": "i", "int64_t": "q", "uint64_t": "Q", "double": "d", "uint8_t": "s"}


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


class _Formats(NamedTuple):
    fixed: struct.Struct  # It leaves the late fields zero.
    pick: Callable[[Mapping[str, Any]], tuple[Any, ...]]  # Its values, in its order.
    whole: struct.Struct  # The late fields, and the bytes around them.


@cache
def _formats(file: str, kernel: str, late: tuple[str, ...], fixed: tuple[str, ...]) -> _Formats:
    (_, layout), unused = argument_of(file, kernel), [*late, *fixed]
    found: dict[str, Field] = {}
    for field in layout.fields:
        if not (name := next((n for n in unused if field.path.endswith(f".{n}")), "")):
            raise TypeError(f"{kernel} gets no value for its field {field.path[1:]}")
        unused.remove(name)
        found[name] = field
    late_found = tuple(name for name in found if name in late)
    if unused or late_found != late:
        raise TypeError(f"{kernel} lacks {unused}, or has {late} in the order {late_found}")

    def format_of(names: Sequence[str], between: str) -> struct.Struct:
        text, at = "=", 0
        for _, offset, code in (found[name] for name in names):
            text, at = f"{text}{offset - at}{between}{code}", offset + struct.calcsize(code)
        return struct.Struct(f"{text}{layout.size_bytes - at}{between}")

    names = [name for name in found if name in fixed]
    pick = itemgetter(*names) if len(names) > 1 else lambda given: tuple(given.values())
    return _Formats(format_of(names, "x"), pick, format_of(late, "s"))


def template(
    file: str, kernel: str, late: tuple[str, ...], fixed: Mapping[str, Any]
) -> tuple[struct.Struct, tuple[Any, ...]]:
    """The struct's format and its pieces, of which every second is left for a `late` field.

    A field is named by the end of its path, such as `m` or `bias.stride`.
    """
    early, pick, whole = _formats(file, kernel, late, tuple(fixed))
    return whole, whole.unpack(early.pack(*pick(fixed)))
