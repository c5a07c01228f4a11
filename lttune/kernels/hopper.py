"""The plans of cuda_src/gemm/hopper.cu."""

import itertools
import math

from lttune.core.call import Call, Operands
from lttune.core.dtypes import FP8
from lttune.core.space import Axis
from lttune.core.untracked import Untracked
from lttune.cuda import functions
from lttune.cuda.driver import Gpu
from lttune.cuda.functions import Function, Launcher
from lttune.cuda.nvrtc import Build
from lttune.kernels import ring
from lttune.kernels.binding import GEMM_OPERANDS, Bound, gemm_fields
from lttune.kernels.family import KernelFamily, Params
from lttune.kernels.hopper_layout import MULTICAST_M, Layout, cycles, lay_out, patches, ring_bytes

# tile_m, tile_n, tile_k, groups, swapped and pingpong. Widths come in small steps, because what
# wins between the two limits is a count of tiles just under a multiple of the count of SMs.
# Small tiles take 256 bytes of K at a step, so that they wait on fewer barriers.
_TILES = (
    *((64, n, 128, 1, 0, 0) for n in (48, 64, 96, 112, 128, 192, 224)),
    *((64, n, 256, 1, 0, 0) for n in (32, 48, 64, 80, 96, 112, 144)),
    *((128, n, 128, 2, 0, 0) for n in (64, 80, 96, 112, 128, 144, 160, 192, 224, 256)),
    *((128, n, 256, 2, 0, 0) for n in (32, 48)),
    *((256, n, 128, 2, 0, 0) for n in (96, 112, 128)),
    *((m, 64, 256, 1, 1, 0) for m in (16, 32, 48)),
    *((m, 128, 128, 2, 1, 0) for m in (16, 48, 96, 160, 192)),
    *((128, n, 128, 2, 0, 1) for n in (96, 112, 128, 144, 160, 176)),
)
# cluster_m, cluster_n and split_k.
_CLUSTERS = (
    (1, 1, 1), (2, 1, 1), (1, 2, 1), (2, 2, 1), (1, 4, 1), (4, 1, 1),
    (1, 1, 2), (1, 1, 4), (2, 1, 2), (1, 2, 2),
)  # fmt: skip
_NO_CLUSTER = {"cluster_m": 1, "cluster_n": 1, "split_k": 1}
# The stages get this much shared memory. The first is all that there is beside the usual
# terms; the second leaves room for another block, of this launch or of the next.
_PIPELINE_KIB = (221, 106, 68)
# Tiles in a band of the raster order: along M or, if negative, along N.
_BANDS = (4, 16, 8, -8, -32)
_HINTS = 16
# Up to this M, constant weights are fetched through a window. It holds what memory delivers in so
# many cycles, and at least what keeps one SM busy. More only lengthens the queues.
_MOST_PACED_M, _WINDOW_CYCLES, _LEAST_WINDOW_BYTES = 64, 3500, 64 * 1024
_LATE = ("x_map.opaque", "w_map.opaque", *GEMM_OPERANDS)


def _window(gpu: Gpu, call: Call, p: Params, layout: Layout) -> int:
    """In stages, or 0 for none."""
    share_bytes = _WINDOW_CYCLES * gpu.memory_bytes_per_cycle / gpu.sm_count
    stages = max(2, round(max(share_bytes, _LEAST_WINDOW_BYTES) / (p["tile_n"] * p["tile_k"])))
    is_paced = call.constant_weights and call.m <= _MOST_PACED_M and stages < layout.stages
    return stages if is_paced else 0


class _WithMaps(Untracked):
    """A launch that first describes x and w to TMA."""

    launch: Launcher
    x_box: tuple[int, int, int, int]
    w_box: tuple[int, int, int, int]

    def __call__(self, stream: int, at: Operands[int], _scratch: int) -> None:
        maps = functions.tensor_map(at.x, self.x_box), functions.tensor_map(at.w, self.w_box)
        self.launch(stream, maps + at)


class Hopper(KernelFamily):
    name = "hopper"
    axes = (
        Axis(("tile_m", "tile_n", "tile_k", "groups", "swapped", "pingpong"), _TILES),
        Axis(("cluster_m", "cluster_n", "split_k"), _CLUSTERS),
        Axis.of("pipeline_kib", _PIPELINE_KIB),
        Axis.of("band", _BANDS),
    )

    def rank(self, call: Call) -> int:
        return 1

    def estimate(self, gpu: Gpu, call: Call, params: Params) -> float:
        return cycles(gpu, call, params)

    def fits(self, gpu: Gpu, call: Call, params: Params) -> bool:
        p = params
        if gpu.arch != 90 or not call.k or (p["pingpong"] and p["split_k"] > 1):
            return False
        takes_fp8 = call.inputs_are_aligned and not p["pingpong"]
        if call.dtype != "int8" and not (call.dtype == FP8 and takes_fp8):
            return False
        if ring.sum_registers(call, p) > ring.MAX_SUM_REGISTERS or (call.gate and p["swapped"]):
            return False
        if p["tile_m"] % (8 * p["cluster_n"]) or p["tile_n"] % (8 * p["cluster_m"]):
            return False
        layout = lay_out(call, p)
        return layout.stages >= 3 and layout.shared_bytes <= ring_bytes(call, p)

    def could_win(self, gpu: Gpu, call: Call, params: Params) -> bool:
        p, m = params, call.m
        tiles_m, cluster = (
            math.ceil(m / p["tile_m"]),
            p["cluster_m"] * p["cluster_n"] * p["split_k"],
        )
        if (
            p["tile_m"] >= max(2 * m, 17 if p["swapped"] else 65)
            or tiles_m < p["cluster_m"]
            or (m >= MULTICAST_M and cluster == 1)
        ):
            return False
        blocks = math.prod(patches(call, p)) * cluster
        single_wave = blocks <= gpu.sm_count
        return not (
            (p["split_k"] > 1 and blocks > 2 * gpu.sm_count)
            or (p["pingpong"] and single_wave)
            or (p["band"] != _BANDS[0] and (single_wave or tiles_m <= _BANDS[0]))
        )

    def hints(self, gpu: Gpu, call: Call) -> list[Params]:
        clusters = [(1, 1, 1), (1, 1, 2), (1, 1, 4)]
        if call.m >= MULTICAST_M or call.constant_weights:
            clusters.insert(0, (2, 1, 1))
        options = (
            self.params(*tile, *cluster, _PIPELINE_KIB[0], _BANDS[0])
            for tile, cluster in itertools.product(_TILES, clusters)
        )
        useful = [p for p in options if self.could_win(gpu, call, p) and self.fits(gpu, call, p)]
        return sorted(useful, key=lambda params: self.estimate(gpu, call, params))[:_HINTS]

    def bind(self, gpu: Gpu, call: Call, params: Params, build: Build) -> Bound:
        p, layout = params, lay_out(call, params)
        trades_registers = p["groups"] == 2 and ring.sum_registers(call, p) > 48
        threads = 128 * p["groups"] + (128 if trades_registers else 96)
        block = build, threads, layout.shared_bytes, layout.cluster
        function = Function(gpu, *block, dependent=call.constant_weights)
        resident = functions.resident_clusters(function)
        if not resident and layout.cluster > 1:
            # A part of a GPU, as under MPS, may have no room for one. The build is the same.
            return self.bind(gpu, call, {**p, **_NO_CLUSTER}, build)
        clusters = layout.patches_m * layout.patches_n
        if p["split_k"] == 1:
            clusters = min(clusters, resident or gpu.sm_count)
        tile_channels = p["tile_n"] // call.rows_per_channel
        shares_w_at_once = layout.blocks <= gpu.sm_count or call.m <= p["band"] * p["tile_m"]
        schedule = {
            "log_cluster_m": p["cluster_m"].bit_length() - 1,
            "log_cluster_n": p["cluster_n"].bit_length() - 1,
            "log_split_k": p["split_k"].bit_length() - 1,
            "clusters": clusters,
            "patches_m": layout.patches_m,
            "patches_n": layout.patches_n,
            "band": p["band"] // p["cluster_m" if p["band"] > 0 else "cluster_n"],
            "steps": layout.steps,
            "stages": layout.stages,
            "x_rows": layout.x_rows,
            "window": _window(gpu, call, p, layout),
            "reads_w_once": call.constant_weights and shares_w_at_once,
            "last_token": max(0, call.m - p["tile_m"]),
            # Outputs are stored eight channels at a time.
            "last_channel": max(0, call.channels + -call.channels % 8 - tile_channels),
        }
        blocks, fields = clusters * layout.cluster, gemm_fields(call) | schedule
        x_box = call.m, call.k, call.x_stride, layout.x_rows // p["cluster_n"]
        w_box = call.n, call.k, call.w_stride, min(tile_channels, p["tile_n"] // p["cluster_m"])
        return Bound(_WithMaps(function.launcher(blocks, _LATE, fields), x_box, w_box))
