"""The one plan of cuda_src/gemm/plain.cu, the last resort for floats and, on sm_75, for int8."""

import math

from lttune.core.call import Call
from lttune.core.plan import KernelPlan
from lttune.core.space import Axis
from lttune.cuda.driver import FIRST_ARCH_WITH_FUSED_KERNELS, Gpu
from lttune.cuda.functions import Function
from lttune.cuda.nvrtc import Build
from lttune.kernels.binding import Bound, bind_gemm, gemm_build
from lttune.kernels.family import KernelFamily, Params

_TILE, _THREADS = 64, 256  # As in plain.cu.
PLAIN = KernelPlan.of("plain", tile_m=_TILE, tile_n=_TILE)


class Plain(KernelFamily):
    name = PLAIN.kernel
    axes = (Axis(("tile_m", "tile_n"), ((_TILE, _TILE),)),)

    def rank(self, call: Call) -> int:
        return 4

    def fits(self, gpu: Gpu, call: Call, params: Params) -> bool:
        return True

    def could_win(self, gpu: Gpu, call: Call, params: Params) -> bool:
        return gpu.arch < FIRST_ARCH_WITH_FUSED_KERNELS

    def hints(self, gpu: Gpu, call: Call) -> list[Params]:
        return [PLAIN.settings] * self.could_win(gpu, call, PLAIN.settings)

    def build(self, call: Call, params: Params) -> Build:
        return gemm_build(call, "gemm/plain")

    def bind(self, gpu: Gpu, call: Call, params: Params, build: Build) -> Bound:
        blocks = math.ceil(call.m / _TILE) * math.ceil(call.n / _TILE)
        return bind_gemm(Function(gpu, build, _THREADS), blocks, call)
