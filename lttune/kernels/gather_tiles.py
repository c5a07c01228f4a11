"""The tiles of cuda_src/gather/gather.cu, and which of them suit a call."""

import itertools
from functools import cache
from typing import NamedTuple

from lttune.core.dtypes import ITEM_BYTES
from lttune.core.plan import KernelPlan, Plan

KERNEL = "gather"
TILE_ROWS = 64  # Of every float tile, as a rulebook is scheduled before its tile is chosen.
# What a block gets on sm_86 and sm_89.
_MAX_SHARED_BYTES = 99 * 1024
_MAX_SUM_REGISTERS = 160


class Tile(NamedTuple):
    tile_m: int
    tile_n: int
    tile_k: int  # In bytes.
    stages: int
    warps_m: int
    warps_n: int

    @property
    def plan(self) -> KernelPlan:
        return KernelPlan.of(KERNEL, **self._asdict())

    @property
    def threads(self) -> int:
        return 32 * self.warps_m * self.warps_n

    def shared_bytes(self, dtype: str) -> int:
        pad = 32 if dtype == "float64" else 16  # As in gather/multiply.cuh.
        w_rows = self.tile_n if dtype == "int8" else self.tile_k // ITEM_BYTES[dtype]
        rows = self.tile_m + w_rows
        return self.stages * ((self.tile_m + self.tile_n) * self.tile_k + rows * pad)


# An expert's rows should fit one tile, as each further tile reads its weights again.
_INT8_TILES = (
    (16, 64, 256, 3, 1, 4), (16, 128, 128, 3, 1, 4), (32, 64, 256, 3, 1, 4),
    (32, 128, 128, 3, 1, 4), (48, 128, 128, 3, 1, 4), (64, 128, 128, 3, 1, 4),
    (64, 256, 64, 3, 1, 4), (80, 128, 128, 2, 1, 4), (80, 256, 64, 3, 1, 4),
    (96, 128, 64, 4, 1, 4), (128, 128, 64, 4, 2, 2), (144, 128, 64, 4, 1, 4),
    (160, 128, 128, 2, 2, 2),
)  # fmt: skip
GENERAL_INT8_TILE = Tile(*_INT8_TILES[5])


@cache
def tiles(dtype: str) -> dict[KernelPlan, Tile]:
    if dtype == "int8":
        found = [Tile(*values) for values in _INT8_TILES]
    else:
        warps = (2, 2), (4, 1), (2, 1), (1, 2)
        grid = itertools.product((16, 32, 64, 128), (32, 64, 128), (2, 3), warps)
        found = [Tile(TILE_ROWS, n, k, stages, *layout) for n, k, stages, layout in grid]
    registers = 2 if dtype == "float64" else 1
    return {
        tile.plan: tile
        for tile in found
        if tile.tile_n >= 16 * tile.warps_n
        and registers * tile.tile_m * tile.tile_n <= _MAX_SUM_REGISTERS * tile.threads
        and tile.shared_bytes(dtype) <= _MAX_SHARED_BYTES
    }


def _covering(size: int, least: int, most: int) -> int:
    return max(least, min(most, 1 << (size - 1).bit_length()))


def tile_of(dtype: str, plan: Plan) -> Tile | None:
    return tiles(dtype).get(plan) if isinstance(plan, KernelPlan) else None


def likely_tiles(dtype: str, rows_per_group: float, k: int, n: int) -> list[Tile]:
    """Those that could win, the default first."""
    known = tiles(dtype).values()
    if dtype == "int8":
        # Most experts get no more than the mean and two deviations.
        usual_rows = min(128, rows_per_group + 2 * rows_per_group**0.5)
        fitting = [tile for tile in known if usual_rows / 3 < tile.tile_m <= 3 * usual_rows + 16]
        return sorted(fitting, key=lambda tile: tile.tile_m < usual_rows)
    tile_n, tile_k = _covering(n, 16, 128), _covering(k * ITEM_BYTES[dtype], 32, 128)
    near = [
        tile
        for tile in known
        if min(tile_n, 64) <= tile.tile_n <= tile_n and tile_k // 2 <= tile.tile_k <= tile_k
    ]
    return sorted(near, key=lambda tile: (-tile.tile_n, -tile.tile_k, tile.stages))
