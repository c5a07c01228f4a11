"""Refusing an `out` that shares memory with an input, which a kernel may still have to read."""

from collections.abc import Sequence
from functools import lru_cache
from types import SimpleNamespace
from typing import Any

from lttune.core.call import Operands
from lttune.core.dtypes import ITEM_BYTES, dtype_name
from lttune.errors import ArgumentError
from lttune.ops.arguments import Arguments

_OUT = Operands._fields.index("out")
# Far more than any real layout needs, and a bound on a search that can take years.
_MAX_WORK: Any = 10**6

# An array's shape, its strides in bytes, and the bytes of an element.
_Footprint = tuple[tuple[int, ...], tuple[int, ...], int]
# For each input: its place among the operands, the distances from out's address to its own
# between which their spans meet, its footprint and out's.
Neighbours = tuple[tuple[int, int, int, _Footprint, _Footprint], ...]


def _span(footprint: _Footprint) -> tuple[int, int]:
    """From the array's address to its lowest byte, and to just past its highest."""
    shape, strides, item_bytes = footprint
    steps = [(size - 1) * stride for size, stride in zip(shape, strides, strict=True)]
    return sum(min(0, step) for step in steps), sum(max(0, step) for step in steps) + item_bytes


def neighbours(given: Arguments) -> Neighbours:
    if not given.has("out"):
        return ()
    footprints = {}
    for place, layout in enumerate(given.layouts):
        if isinstance(layout, tuple) and all(layout[0]):
            item_bytes = ITEM_BYTES[dtype_name(layout[2])]
            unit = 1 if given.kind.strides_are_bytes else item_bytes
            footprints[place] = tuple(layout[0]), tuple([unit * s for s in layout[1]]), item_bytes
    if (out := footprints.pop(_OUT, None)) is None:
        return ()
    low, high = _span(out)
    spans = {place: _span(footprint) for place, footprint in footprints.items()}
    return tuple(
        (at, low - end, high - start, footprints[at], out) for at, (start, end) in spans.items()
    )


def check(inputs: Neighbours, addresses: Sequence[int]) -> None:
    out_address = addresses[_OUT]
    for place, low, high, footprint, out in inputs:
        distance = addresses[place] - out_address
        if low < distance < high and _share_a_byte(footprint, out, distance):
            raise ArgumentError(f"out overlaps {Operands._fields[place]}; give it its own memory")


@lru_cache(maxsize=1024)
def _share_a_byte(first: _Footprint, second: _Footprint, distance: int) -> bool:
    """Spans can meet while rows interleave, as two ranges of one buffer's columns do."""
    import numpy

    def at(address: int, footprint: _Footprint) -> object:
        """NumPy looks at the addresses alone, and reads no memory."""
        shape, strides, item_bytes = footprint
        layout = {"shape": shape, "strides": strides, "typestr": f"V{item_bytes}", "version": 3}
        return numpy.asarray(
            SimpleNamespace(__array_interface__=layout | {"data": (address, True)})
        )

    try:
        return bool(numpy.shares_memory(at(2**56 + distance, first), at(2**56, second), _MAX_WORK))
    except numpy.exceptions.TooHardError:
        return True
