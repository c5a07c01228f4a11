"""The plans of cuda_src/gemm/decode.cu."""

import math

from lttune.core.plan import KernelPlan
from lttune.cuda.driver import Gpu
from lttune.cuda.kernels import Kernel
from lttune.kernels.call import Bound, Call
from lttune.kernels.family import FusedKernel, Params, bind_plain
from lttune.kernels.space import Axis

# tile_m, tile_n, warps and depth.
_TILES = (
    (8, 16, 8, 4), (8, 16, 4, 4), (8, 16, 4, 2), (8, 16, 16, 4), (8, 32, 16, 2),
    (16, 16, 8, 4), (16, 16, 8, 2), (16, 32, 16, 2), (32, 32, 8, 2),
)  # fmt: skip


class Decode(FusedKernel):
    name = "decode"
    axes = (Axis(("tile_m", "tile_n", "warps", "depth"), _TILES),)

    def fits(self, gpu: Gpu, call: Call, params: Params) -> bool:
        g = call.geometry
        return call.inputs_are_aligned and g.k % 16 == 0 and g.m <= params["tile_m"]

    def is_useful(self, gpu: Gpu, call: Call, params: Params) -> bool:
        return params["tile_m"] < max(2 * call.geometry.m, 16)

    def hints(self, gpu: Gpu, call: Call) -> list[KernelPlan]:
        tiles = [tile for tile in _TILES if tile[0] >= call.geometry.m][:1]
        return [
            KernelPlan.of(self.name, **dict(zip(self.axes[0].names, t, strict=True))) for t in tiles
        ]

    def bind(self, gpu: Gpu, call: Call, params: Params) -> Bound:
        build = self.build(call, params)
        kernel = Kernel(gpu, build, 32 * params["warps"], dependent=call.constant_weights)
        return bind_plain(kernel, math.ceil(call.geometry.n / params["tile_n"]), call)
