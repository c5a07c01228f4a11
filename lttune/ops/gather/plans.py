"""A gather-GEMM-scatter call, and its launches of cuda_src/gather/route.cu and gather.cu."""

import math
import struct
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from lttune.core.forms import Grouping
from lttune.core.problem import ITEM_BYTES
from lttune.cuda.driver import Gpu
from lttune.cuda.kernels import Kernel
from lttune.cuda.nvrtc import Build
from lttune.kernels.call import Addresses, Bound, Call, pack_addresses
from lttune.kernels.gather_tiles import Tile
from lttune.ops.gather.table import Table

ROUTE_BUILD = Build("gather/route")
_ROUTE_THREADS, _MAX_ROUTE_BLOCKS = 1024, 16
_SUMS = {"int8": "int", "float64": "double"}


class Routing(NamedTuple):
    """The layout of the experts that tokens chose. Their address comes seventh in a launch."""

    top_k: int
    token_stride: int
    choice_stride: int
    index_bytes: int


@dataclass(frozen=True, slots=True)
class GatherCall:
    first: Call  # The first group's weights and terms, on all rows of x.
    groups: int
    pairs: int
    out_rows: int
    group_strides: tuple[int, int, int]  # Of w, w_scale and the bias, in elements.
    rules: Table | Routing

    @property
    def dtype(self) -> str:
        return self.first.dtype

    @property
    def out_dtype(self) -> str:
        return self.first.out_dtype

    @property
    def out_shape(self) -> tuple[int, int]:
        return self.out_rows, self.first.geometry.n

    @property
    def grouping(self) -> Grouping:
        return Grouping(self.groups, isinstance(self.rules, Routing))


def build(call: GatherCall, tile: Tile) -> Build:
    g = call.first.geometry

    def width(elements: int) -> int:
        bits = elements * ITEM_BYTES[call.dtype] | g.input_alignment_bytes | 16
        return bits & -bits

    w_row = g.k if call.dtype == "int8" else g.n
    return call.first.build(
        "gather/gather",
        in_dtype=call.dtype,
        sum=_SUMS.get(call.dtype, "float"),
        x_width=width(g.x_stride | g.k),
        w_width=width(g.w_stride | call.group_strides[0] | w_row),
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
    launch = Kernel(gpu, ROUTE_BUILD, _ROUTE_THREADS).launcher(blocks)
    layout = routing.token_stride, routing.choice_stride, call.pairs, routing.top_k
    tail = struct.pack("2q6i", *layout, routing.index_bytes, call.groups, tile.tile_m, tiles)

    def route(stream: int, experts: int, first_steps: int) -> tuple[int, ...]:
        groups = first_steps + 4 * (tiles + 1)
        rows = groups + 4 * tiles
        launch(stream, struct.pack("4Q", experts, first_steps, groups, rows) + tail)
        return first_steps, groups, rows, rows

    return route


def bind(gpu: Gpu, call: GatherCall, tile: Tile) -> Bound:
    rules, g = call.rules, call.first.geometry
    if isinstance(rules, Routing):
        tiles, slots_per_row = _routed_tiles(call, tile), call.pairs // g.m
        route = _router(gpu, call, rules, tile)
    else:
        tiles, slots_per_row = rules.tiles, 1
    kernel = Kernel(
        gpu, build(call, tile), tile.threads, shared_bytes=tile.shared_bytes(call.dtype)
    )
    launch_kernel = kernel.launcher(tiles * math.ceil(g.n / tile.tile_n))
    packed, pack_tail = call.first.packed(), struct.Struct("4Q4q").pack

    def launch(stream: int, addresses: Addresses, scratch: int) -> None:
        lists = rules.lists if isinstance(rules, Table) else route(stream, addresses[6], scratch)
        tail = pack_tail(*lists, *call.group_strides, slots_per_row)
        launch_kernel(stream, pack_addresses(*addresses[:6]) + packed + tail)

    return Bound(launch, scratch_bytes(call, tile))
