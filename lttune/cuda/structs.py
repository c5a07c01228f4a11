"""Packing a kernel's one argument, a struct, by the names of its fields.

The layout is read from the kernel's own source, so the two sides cannot drift apart: a field that
is left out, or that does not exist, is an error.
"""

import re
import struct
from collections.abc import Callable, Iterator, Mapping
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


# The format of a run of fixed fields, and what picks their values.
_Run = tuple[struct.Struct, Callable[[Mapping[str, Any]], tuple[Any, ...]]]


def _picker(names: list[str]) -> Callable[[Mapping[str, Any]], tuple[Any, ...]]:
    if len(names) > 1:
        return itemgetter(*names)
    return (lambda fields: (fields[names[0]],)) if names else (lambda _: ())


@cache
def _formats(
    file: str, kernel: str, late: tuple[str, ...], fixed: tuple[str, ...]
) -> tuple[list[_Run], struct.Struct]:
    """The runs of fixed fields around the late ones, and the format that joins them all."""
    (_, layout), unused = argument_of(file, kernel), [*late, *fixed]
    runs, whole, late_found = [], "=", []
    run, at = "=", 0
    names: list[str] = []
    for field in (*layout.fields, Field("", layout.size_bytes, "")):
        name = next((name for name in unused if field.path.endswith(f".{name}")), "")
        if name:
            unused.remove(name)
        elif field.path:
            raise TypeError(f"{kernel} gets no value for its field {field.path[1:]}")
        run, at = f"{run}{field.offset - at}x", field.offset + struct.calcsize(field.code)
        if name in fixed:
            run, names = run + field.code, [*names, name]
        else:
            runs.append((struct.Struct(run), _picker(names)))
            whole, run, names = f"{whole}{struct.calcsize(run)}s{field.code}", "=", []
            late_found.append(name)
    if unused or late_found != [*late, ""]:
        raise TypeError(f"{kernel} lacks {unused}, or has {late} in the order {late_found}")
    return runs, struct.Struct(whole)


def template(
    file: str, kernel: str, late: tuple[str, ...], fixed: Mapping[str, Any]
) -> tuple[struct.Struct, tuple[Any, ...]]:
    """The struct's format and its pieces, of which every second is left for a `late` field.

    A field is named by the end of its path, such as `m` or `bias.stride`.
    """
    runs, whole = _formats(file, kernel, late, tuple(fixed))
    pieces: list[Any] = [0] * (2 * len(runs) - 1)
    pieces[::2] = [run.pack(*pick(fixed)) for run, pick in runs]
    return whole, tuple(pieces)
