"""The plans of cuda_src/gather/decode_experts.cu."""

import math

from lttune.core.call import Operands
from lttune.core.grouped_call import GroupedCall
from lttune.core.space import Axis
from lttune.cuda.driver import Gpu
from lttune.cuda.functions import Function
from lttune.cuda.nvrtc import Build
from lttune.kernels.binding import GEMM_OPERANDS, Bound
from lttune.kernels.family import Params
from lttune.kernels.grouped.family import GroupedFamily, grouped_fields, has_aligned_experts

# tile_m, tile_n, warps and depth.
_TILES = ((8, 16, 4, 4), (8, 32, 4, 2), (8, 32, 4, 4))
# Each block looks through all slots.
_MOST_SLOTS = 512
_BLOCKS_PER_SM = 16  # With more wide tiles than this, the last wave hardly counts.


def are_few(slots: int, groups: int) -> bool:
    """Whether this kernel is the default, so that the slots need no sorting."""
    return slots <= min(128, 4 * groups)


class DecodeExperts(GroupedFamily):
    name = "decode_experts"
    axes = (Axis(("tile_m", "tile_n", "warps", "depth"), _TILES),)

    def rank(self, call: GroupedCall) -> int:
        return 0 if are_few(call.pairs, call.groups) else 2

    def fits(self, gpu: Gpu, call: GroupedCall, params: Params) -> bool:
        return has_aligned_experts(call) and call.pairs <= _MOST_SLOTS

    def could_win(self, gpu: Gpu, call: GroupedCall, params: Params) -> bool:
        return call.pairs <= 16 * call.groups

    def hints(self, gpu: Gpu, call: GroupedCall) -> list[Params]:
        """Narrow tiles spread a few slots over all SMs. Wide ones read x and the slots less."""
        are_scarce = call.pairs * call.first.n <= 32 * _BLOCKS_PER_SM * gpu.sm_count
        width = 16 if are_scarce and call.pairs <= call.groups else 32
        return sorted(super().hints(gpu, call), key=lambda params: params["tile_n"] != width)

    def bind(self, gpu: Gpu, call: GroupedCall, params: Params, build: Build) -> Bound:
        function = Function(gpu, build, 32 * params["warps"], dependent=True)
        blocks = call.pairs * math.ceil(call.first.n / params["tile_n"])
        fields = grouped_fields(call) | call.choices._asdict()
        fields["w_group_stride"] = call.w_group_stride
        launch_kernel = function.launcher(blocks, ("experts", *GEMM_OPERANDS), fields)

        def launch(stream: int, at: Operands[int], _scratch: int) -> None:
            launch_kernel(stream, (at.rules, *at))

        return Bound(launch)
