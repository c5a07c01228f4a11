"""The plans of cuda_src/gather/gather.cu, which takes any dtype, layout and rules."""

import itertools
import math
from functools import cache

from lttune.core.call import Operands
from lttune.core.dtypes import ITEM_BYTES
from lttune.core.grouped_call import GroupedCall, Schedule
from lttune.core.plan import KernelPlan
from lttune.core.space import Axis
from lttune.cuda.driver import Gpu
from lttune.cuda.functions import Function
from lttune.cuda.nvrtc import Build
from lttune.kernels.binding import GEMM_OPERANDS, Bound, gemm_build
from lttune.kernels.family import Params
from lttune.kernels.grouped import route
from lttune.kernels.grouped.family import GroupedFamily, grouped_fields
from lttune.kernels.grouped.rulebook import TILE_ROWS

_NAMES = ("tile_m", "tile_n", "tile_k", "stages", "warps_m", "warps_n")  # tile_k counts bytes.
# An expert's rows should fit one tile, as each further tile reads its weights again.
_INT8_TILES = (
    (16, 64, 256, 3, 1, 4), (16, 128, 128, 3, 1, 4), (32, 64, 256, 3, 1, 4),
    (32, 128, 128, 3, 1, 4), (48, 128, 128, 3, 1, 4), (64, 128, 128, 3, 1, 4),
    (64, 256, 64, 3, 1, 4), (80, 128, 128, 2, 1, 4), (80, 256, 64, 3, 1, 4),
    (96, 128, 64, 4, 1, 4), (128, 128, 64, 4, 2, 2), (144, 128, 64, 4, 1, 4),
    (160, 128, 128, 2, 2, 2),
)  # fmt: skip
# They have one height, as a rulebook is scheduled before its tile is chosen.
_FLOAT_TILES = tuple(
    (TILE_ROWS, n, k, stages, *warps)
    for n, k, stages, warps in itertools.product(
        (16, 32, 64, 128), (32, 64, 128), (2, 3), ((2, 2), (4, 1), (2, 1), (1, 2))
    )
)
GENERAL_INT8 = KernelPlan.of("gather", **dict(zip(_NAMES, _INT8_TILES[5], strict=True)))
# What a block gets on sm_86 and sm_89.
_MAX_SHARED_BYTES = 99 * 1024
_MAX_SUM_REGISTERS = 160


def _threads(p: Params) -> int:
    return 32 * p["warps_m"] * p["warps_n"]


def _shared_bytes(dtype: str, p: Params) -> int:
    pad = 32 if dtype == "float64" else 16  # As in gather/multiply.cuh.
    w_rows = p["tile_n"] if dtype == "int8" else p["tile_k"] // ITEM_BYTES[dtype]
    return p["stages"] * ((p["tile_m"] + p["tile_n"]) * p["tile_k"] + (p["tile_m"] + w_rows) * pad)


@cache
def _tiles(dtype: str) -> list[Params]:
    listed = _INT8_TILES if dtype == "int8" else _FLOAT_TILES
    registers = 2 if dtype == "float64" else 1
    return [
        p
        for p in (dict(zip(_NAMES, tile, strict=True)) for tile in listed)
        if p["tile_n"] >= 16 * p["warps_n"]
        and registers * p["tile_m"] * p["tile_n"] <= _MAX_SUM_REGISTERS * _threads(p)
        and _shared_bytes(dtype, p) <= _MAX_SHARED_BYTES
    ]


def _covering(size: int, least: int, most: int) -> int:
    return max(least, min(most, 1 << (size - 1).bit_length()))


class Gather(GroupedFamily):
    name = GENERAL_INT8.kernel
    axes = (Axis(_NAMES, _INT8_TILES + _FLOAT_TILES),)

    def tiles(self, dtype: str) -> list[Params]:
        return _tiles(dtype)

    def rank(self, call: GroupedCall) -> int:
        return 2

    def fits(self, gpu: Gpu, call: GroupedCall, params: Params) -> bool:
        return True

    def could_win(self, gpu: Gpu, call: GroupedCall, params: Params) -> bool:
        if call.dtype == "int8":
            rows = min(128, call.usual_rows)
            return rows / 3 < params["tile_m"] <= 3 * rows + 16
        tile_n = _covering(call.first.n, 16, 128)
        tile_k = _covering(call.first.k * ITEM_BYTES[call.dtype], 32, 128)
        is_wide_enough = min(tile_n, 64) <= params["tile_n"] <= tile_n
        return is_wide_enough and tile_k // 2 <= params["tile_k"] <= tile_k

    def hints(self, gpu: Gpu, call: GroupedCall) -> list[Params]:
        useful = super().hints(gpu, call)
        if call.dtype == "int8":
            return sorted(useful, key=lambda p: p["tile_m"] < min(128, call.usual_rows))
        return sorted(useful, key=lambda p: (-p["tile_n"], -p["tile_k"], p["stages"]))

    def build(self, call: GroupedCall, params: Params) -> Build:
        first = call.first

        def width(elements: int) -> int:
            bits = elements * ITEM_BYTES[call.dtype] | first.input_alignment_bytes | 16
            return bits & -bits

        w_row = first.k if call.dtype == "int8" else first.n
        return gemm_build(
            first,
            "gather/gather",
            routed=int(call.is_routed),
            x_width=width(first.x_stride | first.k),
            w_width=width(first.w_stride | call.w_group_stride | w_row),
            **params,
        )

    def bind(self, gpu: Gpu, call: GroupedCall, params: Params, build: Build) -> Bound:
        block = build, _threads(params), _shared_bytes(call.dtype, params)
        function, height = Function(gpu, *block, dependent=call.is_routed), params["tile_m"]
        across = math.ceil(call.first.n / params["tile_n"])
        fields = grouped_fields(call) | {"w_group_stride": call.w_group_stride}
        if isinstance(call.rules, Schedule):
            fields |= call.rules._asdict() | dict.fromkeys(route.LATE, 0)
            blocks = math.ceil(call.out_rows / height) * across
            return Bound(function.launcher(blocks, GEMM_OPERANDS, fields))
        blocks, late = route.most_tiles(call.rules, height) * across, route.LATE + GEMM_OPERANDS
        launch_kernel = function.launcher(blocks, late, fields | Schedule()._asdict())

        def launch(stream: int, lists: tuple[int, int], at: Operands[int]) -> None:
            launch_kernel(stream, lists + at)

        return route.after_sorting(gpu, call, height, launch)
