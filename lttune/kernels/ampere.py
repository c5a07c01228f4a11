"""The plans of cuda_src/gemm/ampere.cu."""

import math

from lttune.core.call import Call
from lttune.core.plan import KernelPlan
from lttune.core.space import Axis
from lttune.cuda.driver import FIRST_ARCH_WITH_FUSED_KERNELS, Gpu
from lttune.cuda.functions import Function
from lttune.cuda.nvrtc import Build
from lttune.kernels.binding import Bound, bind_gemm, tile_terms_bytes
from lttune.kernels.family import KernelFamily, Params

# `unaligned` is always 0. The plans in caches name it.
_NAMES = ("tile_m", "tile_n", "tile_k", "stages", "warps_m", "warps_n", "unaligned")
# The largest first. All fit the 99 KiB of shared memory that a block gets on sm_86 and sm_89.
_TILES = (
    (128, 256, 64, 4, 2, 4, 0), (256, 128, 64, 3, 4, 2, 0), (128, 192, 64, 4, 2, 4, 0),
    (128, 128, 64, 4, 2, 2, 0), (128, 96, 128, 3, 2, 2, 0), (128, 64, 128, 4, 2, 2, 0),
    (64, 128, 128, 4, 2, 2, 0), (64, 64, 128, 6, 2, 2, 0), (64, 32, 256, 4, 4, 2, 0),
    (32, 64, 256, 4, 2, 4, 0), (32, 32, 256, 6, 2, 2, 0),
)  # fmt: skip
GENERAL = KernelPlan.of("ampere", **dict(zip(_NAMES, _TILES[7], strict=True)))


def _blocks(call: Call, params: Params) -> int:
    return math.ceil(call.m / params["tile_m"]) * math.ceil(call.n / params["tile_n"])


def _shared_bytes(params: Params) -> int:
    return params["stages"] * (params["tile_m"] + params["tile_n"]) * params["tile_k"]


class Ampere(KernelFamily):
    name = "ampere"
    axes = (Axis(_NAMES, _TILES),)

    def rank(self, call: Call) -> int:
        return 3

    def fits(self, gpu: Gpu, call: Call, params: Params) -> bool:
        terms_bytes = tile_terms_bytes(call, params["tile_m"], params["tile_n"])
        has_room = _shared_bytes(params) + terms_bytes <= gpu.shared_bytes
        return gpu.arch >= FIRST_ARCH_WITH_FUSED_KERNELS and call.dtype == "int8" and has_room

    def could_win(self, gpu: Gpu, call: Call, params: Params) -> bool:
        has_wgmma = gpu.arch == 90 and call.k  # The Hopper kernel is then always faster.
        return not has_wgmma and params["tile_m"] <= max(2 * call.m, 32)

    def hints(self, gpu: Gpu, call: Call) -> list[Params]:
        def cost(params: Params) -> float:
            """Waves, times a tile's arithmetic and the loads that feed it."""
            m, n = params["tile_m"], params["tile_n"]
            return math.ceil(_blocks(call, params) / gpu.sm_count) * (m * n + 48 * (m + n))

        tiles = [self.params(*tile) for tile in _TILES]
        useful = [params for params in tiles if self.could_win(gpu, call, params)]
        return sorted((p for p in useful if self.fits(gpu, call, p)), key=cost)[:1]

    def bind(self, gpu: Gpu, call: Call, params: Params, build: Build) -> Bound:
        threads = 32 * params["warps_m"] * params["warps_n"]
        block = build, threads, _shared_bytes(params)
        function = Function(gpu, *block, dependent=call.constant_weights)
        return bind_gemm(function, _blocks(call, params), call)
