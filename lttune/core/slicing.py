"""Cutting a matrix into runs of whole rows, for work that cannot take all of it at once."""

from lttune.errors import ArgumentError


def row_slices(rows: int, row_elements: int, limit: int = 2**31 - 1) -> list[slice]:
    """Return the fewest slices of whole rows that each hold at most `limit` elements.

    All but the last are equally long. With the default limit, int32 can index each of them.
    """
    if rows < 0 or row_elements < 0:
        raise ArgumentError(f"rows and row_elements cannot be negative: {rows}, {row_elements}")
    if max(1, row_elements) > limit:
        raise ArgumentError(f"one row of {row_elements} elements is over the limit of {limit}")
    step = limit // max(1, row_elements)
    return [slice(start, min(rows, start + step)) for start in range(0, rows, step)]
