"""From a rulebook's pairs to the schedule of cuda_src/gather/gather.cu.

`xp` is CuPy for a caller's rulebook, and NumPy for the tuner's made-up ones.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from lttune.errors import ArgumentError
from lttune.kernels.gather_tiles import TILE_ROWS

# A float64 holds a set of so many groups exactly. More share bits, which only sorts less well.
_KEY_BITS = 52


class Table(NamedTuple):
    """A schedule on the GPU: its four lists of int32, one after the other."""

    address: int
    tiles: int
    steps: int

    @property
    def lists(self) -> tuple[int, int, int, int]:
        groups = self.address + 4 * (self.tiles + 1)
        out_rows = groups + 4 * self.steps
        return self.address, groups, out_rows, out_rows + 4 * self.tiles * TILE_ROWS


def checked_rows(xp: Any, name: str, rows: Any, pairs: int, limit_name: str, limit: int) -> Any:
    if rows.shape != (pairs,):
        found = list(rows.shape)
        raise ArgumentError(
            f"{name} must list the {pairs} rows that counts adds up to, not {found}"
        )
    if pairs and rows.dtype.kind not in "iu":
        raise ArgumentError(f"{name} must hold integers, not {rows.dtype}")
    if pairs and not 0 <= int(rows.min()) <= int(rows.max()) < limit:
        rows = rows.astype("int64")
        at = int(xp.argmax((rows < 0) | (rows >= limit)))
        raise ArgumentError(f"{name}[{at}] is {int(rows[at])}, but {limit_name} is {limit}")
    return rows.astype("int32", copy=False)


def schedule(
    xp: Any, gather: Any, scatter: Any, counts: Sequence[int], out_rows: int
) -> tuple[Any, int, int]:
    """Return the lists of a Table in one array, and its counts of tiles and steps.

    A tile takes a step for each group that any of its rows uses. So rows are first sorted by the
    groups that they use. The rarest group counts most, as it wastes most where it strays.
    """
    groups, tiles = len(counts), math.ceil(out_rows / TILE_ROWS)
    ends = xp.cumsum(xp.asarray(counts, "int64"))
    group = xp.searchsorted(ends, xp.arange(len(gather)), side="right")
    commonest = sorted(range(groups), key=counts.__getitem__, reverse=True)
    bits = {
        at: 2.0 ** (rank * min(groups, _KEY_BITS) // groups) for rank, at in enumerate(commonest)
    }
    used = xp.zeros(out_rows, "float64")
    xp.add.at(used, scatter, xp.asarray([bits[at] for at in range(groups)])[group])
    order = xp.argsort(-used)
    places = xp.empty(out_rows, "int64")
    places[order] = xp.arange(out_rows)
    tile, place = xp.divmod(places[scatter], TILE_ROWS)
    steps, step = xp.unique(tile * groups + group, return_inverse=True)

    in_rows = xp.full(len(steps) * TILE_ROWS, -1, "int32")
    in_rows[step * TILE_ROWS + place] = gather
    if int((in_rows >= 0).sum()) < len(gather):
        pairs, times = xp.unique(group * out_rows + scatter, return_counts=True)
        at, row = divmod(int(pairs[xp.argmax(times)]), out_rows)
        raise ArgumentError(f"scatter lists row {row} more than once in group {at}")
    first_steps = xp.searchsorted(steps, xp.arange(tiles + 1) * groups)
    lists = first_steps, steps % groups, order, xp.full(-out_rows % TILE_ROWS, -1), in_rows
    return xp.concatenate([each.astype("int32", copy=False) for each in lists]), tiles, len(steps)
