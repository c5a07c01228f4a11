"""The plans of cuda_src/gemm/decode.cu."""

import math

from lttune.core.call import Call
from lttune.core.space import Axis
from lttune.cuda.driver import FIRST_ARCH_WITH_FUSED_KERNELS, Gpu
from lttune.cuda.functions import Function
from lttune.cuda.nvrtc import Build
from lttune.kernels.binding import Bound, bind_gemm
from lttune.kernels.family import KernelFamily, Params

# tile_m, tile_n, warps and depth.
_TILES = (
    (8, 16, 8, 4), (8, 16, 4, 4), (8, 16, 4, 2), (8, 16, 16, 4), (8, 32, 16, 2),
    (16, 16, 8, 4), (16, 16, 8, 2), (16, 32, 16, 2), (32, 32, 8, 2),
)  # fmt: skip
# Above this M, every block reading all of x costs more than it saves.
_MOST_TOKENS = 8


class Decode(KernelFamily):
    name = "decode"
    axes = (Axis(("tile_m", "tile_n", "warps", "depth"), _TILES),)

    def rank(self, call: Call) -> int:
        return 0 if call.m <= _MOST_TOKENS else 2

    def fits(self, gpu: Gpu, call: Call, params: Params) -> bool:
        return gpu.arch >= FIRST_ARCH_WITH_FUSED_KERNELS and call.m <= params["tile_m"]

    def could_win(self, gpu: Gpu, call: Call, params: Params) -> bool:
        return params["tile_m"] < max(2 * call.m, 16)

    def hints(self, gpu: Gpu, call: Call) -> list[Params]:
        return [self.params(*tile) for tile in _TILES if tile[0] >= call.m][:1]

    def bind(self, gpu: Gpu, call: Call, params: Params, build: Build) -> Bound:
        function = Function(gpu, build, 32 * params["warps"], dependent=call.constant_weights)
        return bind_gemm(function, math.ceil(call.n / params["tile_n"]), call)
