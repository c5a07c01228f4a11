"""A gather-GEMM-scatter call, and its launches of cuda_src/gather/route.cu and gather.cu."""

import math
from collections.abc import Callable
from typing import NamedTuple

from lttune.core.call import Call, Operands
from lttune.core.dtypes import ITEM_BYTES
from lttune.core.variant import Variant
from lttune.cuda.driver import Gpu
from lttune.cuda.functions import Function
from lttune.cuda.nvrtc import Build
from lttune.kernels.binding import GEMM_OPERANDS, Bound, gemm_build, gemm_fields
from lttune.kernels.gather_tiles import Tile
from lttune.ops.gather.table import Table

ROUTE_BUILD = Build("gather/route")
_ROUTE_THREADS, _MAX_ROUTE_BLOCKS = 1024, 16
_LISTS = ("first_steps", "groups", "out_rows", "in_rows")
_SUMS = {"int8": "int", "float64": "double"}


class Routing(NamedTuple):
    """The layout of the experts that tokens chose."""

    top_k: int
    token_stride: int
    choice_stride: int
    index_bytes: int


class GatherCall(NamedTuple):
    first: Call  # The first group's weights and terms, on all rows of x.
    groups: int
    pairs: int
    out_rows: int
    w_group_stride: int
    rules: Table | Routing

    @property
    def dtype(self) -> str:
        return self.first.dtype

    @property
    def out_dtype(self) -> str:
        return self.first.out_dtype

    @property
    def out_shape(self) -> tuple[int, int]:
        return self.out_rows, self.first.n

    @property
    def variant(self) -> Variant:
        is_routed = isinstance(self.rules, Routing)
        return Variant(experts=self.groups) if is_routed else Variant(groups=self.groups)


def build(call: GatherCall, tile: Tile) -> Build:
    first = call.first

    def width(elements: int) -> int:
        bits = elements * ITEM_BYTES[call.dtype] | first.input_alignment_bytes | 16
        return bits & -bits

    w_row = first.k if call.dtype == "int8" else first.n
    return gemm_build(
        call.first,
        "gather/gather",
        in_dtype=call.dtype,
        sum=_SUMS.get(call.dtype, "float"),
        x_width=width(first.x_stride | first.k),
        w_width=width(first.w_stride | call.w_group_stride | w_row),
        **tile._asdict(),
    )


def _routed_tiles(call: GatherCall, tile: Tile) -> int:
    """The most that a routing needs: each group, and the bad indices, may end in a part of one."""
    return call.pairs // tile.tile_m + min(call.groups + 1, call.pairs)


def scratch_bytes(call: GatherCall, tile: Tile) -> int:
    is_routed = isinstance(call.rules, Routing)
    return 4 * (_routed_tiles(call, tile) * (tile.tile_m + 2) + 1) if is_routed else 0


def _router(
    gpu: Gpu, call: GatherCall, routing: Routing, tile: Tile
) -> Callable[[int, int, int], tuple[int, ...]]:
    """Return route(stream, experts, scratch), which gives the addresses of the schedule."""
    tiles = _routed_tiles(call, tile)
    blocks = min(_MAX_ROUTE_BLOCKS, math.ceil(call.pairs / _ROUTE_THREADS))
    sizes = {
        "slots": call.pairs,
        "group_count": call.groups,
        "tile_rows": tile.tile_m,
        "tiles": tiles,
    }
    late = "experts", "first_steps", "groups", "rows"
    launch = Function(gpu, ROUTE_BUILD, _ROUTE_THREADS).launcher(
        blocks, late, routing._asdict() | sizes
    )

    def route(stream: int, experts: int, first_steps: int) -> tuple[int, ...]:
        groups = first_steps + 4 * (tiles + 1)
        rows = groups + 4 * tiles
        launch(stream, (experts, first_steps, groups, rows))
        return first_steps, groups, rows, rows

    return route


def bind(gpu: Gpu, call: GatherCall, tile: Tile) -> Bound:
    rules, first = call.rules, call.first
    if isinstance(rules, Routing):
        tiles, slots_per_row = _routed_tiles(call, tile), call.pairs // first.m
        route = _router(gpu, call, rules, tile)
    else:
        tiles, slots_per_row = rules.tiles, 1
    function = Function(gpu, build(call, tile), tile.threads, tile.shared_bytes(call.dtype))
    fields = gemm_fields(first) | {
        "w_group_stride": call.w_group_stride,
        "slots_per_row": slots_per_row,
    }
    blocks = tiles * math.ceil(first.n / tile.tile_n)
    launch_kernel = function.launcher(blocks, _LISTS + GEMM_OPERANDS, fields)

    def launch(stream: int, at: Operands[int], scratch: int) -> None:
        lists = rules.lists if isinstance(rules, Table) else route(stream, at.rules, scratch)
        launch_kernel(stream, lists + at)

    return Bound(launch, scratch_bytes(call, tile))
