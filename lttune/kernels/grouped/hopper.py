"""The plans of cuda_src/gather/hopper_experts.cu."""

import math

from lttune.core.call import Operands
from lttune.core.grouped_call import GroupedCall
from lttune.core.scheme import ROW_BYTES
from lttune.core.space import Axis
from lttune.cuda import functions
from lttune.cuda.driver import Gpu
from lttune.cuda.functions import Function
from lttune.cuda.nvrtc import Build
from lttune.kernels import ring
from lttune.kernels.binding import GEMM_OPERANDS, Bound
from lttune.kernels.family import Params
from lttune.kernels.grouped import route
from lttune.kernels.grouped.family import GroupedFamily, grouped_fields, has_aligned_experts

# tile_m, tile_n, tile_k, groups and pingpong. Of each height, the default comes first.
_TILES = (
    (64, 256, 128, 2, 1), (64, 128, 256, 1, 0),
    (128, 256, 128, 2, 0), (128, 192, 128, 2, 0), (128, 176, 128, 2, 1),
)  # fmt: skip
_LATE = ("w_map.opaque", *route.LATE, *GEMM_OPERANDS)
_INT32_END = 2**31


class HopperExperts(GroupedFamily):
    name = "hopper_experts"
    axes = (Axis(("tile_m", "tile_n", "tile_k", "groups", "pingpong"), _TILES),)

    def rank(self, call: GroupedCall) -> int:
        return 1

    def fits(self, gpu: Gpu, call: GroupedCall, params: Params) -> bool:
        first = call.first
        if gpu.arch != 90 or not has_aligned_experts(call) or first.k % ROW_BYTES:
            return False
        # One tensor map describes the rows of all groups.
        group_rows, rest = divmod(call.w_group_stride, first.w_stride)
        counts = first.x_stride, call.groups * group_rows + 2 * first.n
        return first.out_is_aligned and not rest and group_rows >= 0 and max(counts) < _INT32_END

    def could_win(self, gpu: Gpu, call: GroupedCall, params: Params) -> bool:
        return params["tile_m"] == 64 or call.usual_rows > 32

    def hints(self, gpu: Gpu, call: GroupedCall) -> list[Params]:
        height = 64 if call.usual_rows <= 160 else 128
        return sorted(super().hints(gpu, call), key=lambda params: params["tile_m"] != height)

    def macros(self, params: Params) -> dict[str, int]:
        return super().macros(params) | {"swapped": 0}

    def bind(self, gpu: Gpu, call: GroupedCall, params: Params, build: Build) -> Bound:
        first, (tile_m, tile_n, tile_k, groups, _) = call.first, map(params.__getitem__, self.names)
        stage_bytes, out_rows_bytes = (tile_m + tile_n) * tile_k, 2 * 4 * tile_m
        stages = min(ring.MAX_STAGES, ring.free_bytes(first, params, out_rows_bytes) // stage_bytes)
        function = Function(gpu, build, 128 * (groups + 1), stages * stage_bytes, dependent=True)
        group_rows = call.w_group_stride // first.w_stride
        fields = grouped_fields(call) | {
            "steps": math.ceil(first.k / tile_k),
            "stages": stages,
            "x_rows": tile_m,
            "w_group_rows": group_rows,
        }
        launch_kernel, rows = function.launcher(gpu.sm_count, _LATE, fields), first.n
        rows += (call.groups - 1) * group_rows
        w_box = rows, first.k, first.w_stride, tile_n // first.rows_per_channel

        def launch(stream: int, lists: tuple[int, int], at: Operands[int]) -> None:
            launch_kernel(stream, (functions.tensor_map(at.w, w_box), *lists, *at))

        return route.after_sorting(gpu, call, tile_m, launch)
