"""The plans of cuda_src/gemm/decode.cu."""

import math

from lttune.core.call import Call
from lttune.core.dtypes import FP8
from lttune.core.scheme import ROW_BYTES
from lttune.core.space import Axis
from lttune.cuda.driver import FIRST_ARCH_WITH_FP8, FIRST_ARCH_WITH_FUSED_KERNELS, Gpu
from lttune.cuda.functions import Function
from lttune.cuda.nvrtc import Build
from lttune.kernels.binding import Bound, bind_gemm
from lttune.kernels.family import KernelFamily, Params

# tile_m, tile_n, warps and depth.
_TILES = ((8, 16, 8, 4), (8, 16, 4, 4), (8, 16, 4, 2), (16, 16, 8, 4), (16, 16, 8, 2))
# Above this M, every block reading all of x costs more than it saves.
_MOST_TOKENS = 8
# Larger weights, if they are constant, go faster through the Hopper kernel's ring.
_MOST_CONSTANT_BYTES = 5 * 2**20


class Decode(KernelFamily):
    name = "decode"
    axes = (Axis(("tile_m", "tile_n", "warps", "depth"), _TILES),)

    def rank(self, call: Call) -> int:
        suits_a_ring = call.constant_weights and call.k * call.n > _MOST_CONSTANT_BYTES
        return 0 if call.m <= _MOST_TOKENS and not suits_a_ring else 2

    def fits(self, gpu: Gpu, call: Call, params: Params) -> bool:
        if call.dtype == FP8:
            has_whole_rows = call.inputs_are_aligned and not call.k % ROW_BYTES
            runs = gpu.arch >= FIRST_ARCH_WITH_FP8 and has_whole_rows
        else:
            runs = gpu.arch >= FIRST_ARCH_WITH_FUSED_KERNELS and call.dtype == "int8"
        return runs and call.m <= params["tile_m"]

    def could_win(self, gpu: Gpu, call: Call, params: Params) -> bool:
        return params["tile_m"] < max(2 * call.m, 16)

    def hints(self, gpu: Gpu, call: Call) -> list[Params]:
        return [self.params(*tile) for tile in _TILES if tile[0] >= call.m][:1]

    def bind(self, gpu: Gpu, call: Call, params: Params, build: Build) -> Bound:
        function = Function(gpu, build, 32 * params["warps"], dependent=call.constant_weights)
        return bind_gemm(function, math.ceil(call.n / params["tile_n"]), call)
