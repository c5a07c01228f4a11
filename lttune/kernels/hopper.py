"""The plans of cuda_src/gemm/hopper.cu."""

import itertools
import math
from typing import NamedTuple

from lttune.core.call import Call, Operands
from lttune.core.dtypes import FP8
from lttune.core.space import Axis
from lttune.cuda import functions
from lttune.cuda.driver import Gpu
from lttune.cuda.functions import Function
from lttune.cuda.nvrtc import Build
from lttune.kernels import ring
from lttune.kernels.binding import GEMM_OPERANDS, Bound, gemm_fields
from lttune.kernels.family import KernelFamily, Params

# tile_m, tile_n, tile_k, groups, swapped and pingpong. Widths come in small steps, because what
# wins between the two limits is a count of tiles just under a multiple of the count of SMs.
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
# From this M on, a layer runs into the power limit. A plan without multicast can then lose a
# tenth, though it leads in a short race.
_MULTICAST_M = 1024
# Up to this M, constant weights are fetched through a window. It holds what memory delivers in so
# many cycles, and at least what keeps one SM busy. More only lengthens the queues.
_MOST_PACED_M, _WINDOW_CYCLES, _LEAST_WINDOW_BYTES = 64, 3500, 64 * 1024
_LATE = ("x_map.opaque", "w_map.opaque", *GEMM_OPERANDS)


class _Layout(NamedTuple):
    """How a plan divides a call."""

    patches_m: int
    patches_n: int
    cluster: int
    steps: int
    x_rows: int
    stages: int
    shared_bytes: int

    @property
    def blocks(self) -> int:
        return self.patches_m * self.patches_n * self.cluster


def _ring_bytes(call: Call, p: Params) -> int:
    return min(1024 * p["pipeline_kib"], ring.free_bytes(call, p))


def _lay_out(call: Call, p: Params) -> _Layout:
    tile_m, tile_n, split_k = p["tile_m"], p["tile_n"], p["split_k"]
    # TMA's swizzle repeats every 8 rows, and each block of a cluster loads an equal slice.
    slice_rows = 8 * p["cluster_n"]
    x_rows = min(tile_m, math.ceil(call.m / slice_rows) * slice_rows)
    stage_bytes = (x_rows + tile_n) * p["tile_k"]
    overread_bytes = max(0, tile_m - x_rows - tile_n) * ring.BOX_K
    stages = min(ring.MAX_STAGES, (_ring_bytes(call, p) - overread_bytes) // stage_bytes)
    inbox_bytes = 4 * tile_m * tile_n if split_k > 1 else 0
    return _Layout(
        patches_m=math.ceil(call.m / (tile_m * p["cluster_m"])),
        patches_n=math.ceil(call.n / (tile_n * p["cluster_n"])),
        cluster=p["cluster_m"] * p["cluster_n"] * split_k,
        steps=math.ceil(call.k / (p["tile_k"] * split_k)),
        x_rows=x_rows,
        stages=stages,
        shared_bytes=max(stages * stage_bytes + overread_bytes, inbox_bytes),
    )


def _window(gpu: Gpu, call: Call, p: Params, layout: _Layout) -> int:
    """In stages, or 0 for none."""
    share_bytes = _WINDOW_CYCLES * gpu.memory_bytes_per_cycle / gpu.sm_count
    stages = max(2, round(max(share_bytes, _LEAST_WINDOW_BYTES) / (p["tile_n"] * p["tile_k"])))
    is_paced = call.constant_weights and call.m <= _MOST_PACED_M and stages < layout.stages
    return stages if is_paced else 0


def _estimate_cycles(gpu: Gpu, call: Call, p: Params) -> float:
    """A rough time on one SM, good only for ranking. The rates are for one cycle of an H100."""
    multiplies, l2_bytes, memory_bytes, outputs = 4096, 80, 1650, 18
    shortest_step, split_cycles = 230, 1600
    layout, area = _lay_out(call, p), p["tile_m"] * p["tile_n"]
    # Narrow MMAs fall short of the full rate, sooner if only one warpgroup issues them at a time.
    columns = p["tile_m" if p["swapped"] else "tile_n"]
    paid_columns = max(columns, 128 if p["pingpong"] else (columns + 64) / 2)
    mma = area * p["tile_k"] / multiplies * paid_columns / columns
    if call.dtype == FP8 and p["groups"] == 1:
        mma *= 1.8  # The tensor cores wait while it adds up its partial sums.
    loads = (layout.x_rows + p["tile_n"] / p["cluster_m"]) * p["tile_k"] / l2_bytes
    step = max(mma, loads, shortest_step) + 0.035 * min(mma, loads)
    tile = layout.steps * step + (0 if p["pingpong"] else area / outputs)
    work, memory = math.ceil(layout.blocks / gpu.sm_count) * tile, call.n * call.k / memory_bytes
    reduction = split_cycles + area / 8 if p["split_k"] > 1 else 0
    # Over several waves and rows of tiles, a lone warpgroup falls further behind two.
    is_lone = p["groups"] == 1 and call.m > 128 and layout.blocks > gpu.sm_count
    return (max(work, memory) + 0.22 * min(work, memory) + reduction) * (1.15 if is_lone else 1)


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
        return _estimate_cycles(gpu, call, params)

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
        layout = _lay_out(call, p)
        return layout.stages >= 3 and layout.shared_bytes <= _ring_bytes(call, p)

    def could_win(self, gpu: Gpu, call: Call, params: Params) -> bool:
        p, m = params, call.m
        layout, tiles_m = _lay_out(call, p), math.ceil(m / p["tile_m"])
        single_wave = layout.blocks <= gpu.sm_count
        return not (
            p["tile_m"] >= max(2 * m, 17 if p["swapped"] else 65)
            or tiles_m < p["cluster_m"]
            or (p["split_k"] > 1 and layout.blocks > 2 * gpu.sm_count)
            or (p["pingpong"] and single_wave)
            or (p["band"] != _BANDS[0] and (single_wave or tiles_m <= _BANDS[0]))
            or (m >= _MULTICAST_M and layout.cluster == 1)
        )

    def hints(self, gpu: Gpu, call: Call) -> list[Params]:
        cluster_m = 2 if call.m >= _MULTICAST_M else 1
        clusters = (cluster_m, 1, 1), (1, 1, 2), (1, 1, 4)
        options = (
            self.params(*tile, *cluster, _PIPELINE_KIB[0], _BANDS[0])
            for tile, cluster in itertools.product(_TILES, clusters)
        )
        useful = [p for p in options if self.fits(gpu, call, p) and self.could_win(gpu, call, p)]
        return sorted(useful, key=lambda params: self.estimate(gpu, call, params))[:_HINTS]

    def bind(self, gpu: Gpu, call: Call, params: Params, build: Build) -> Bound:
        p, layout = params, _lay_out(call, params)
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
        launch_kernel, tensor_map = function.launcher(blocks, _LATE, fields), functions.tensor_map
        x_box = call.m, call.k, call.x_stride, layout.x_rows // p["cluster_n"]
        w_box = call.n, call.k, call.w_stride, min(tile_channels, p["tile_n"] // p["cluster_m"])

        def launch(stream: int, at: Operands[int], _scratch: int) -> None:
            maps = tensor_map(at.x, x_box), tensor_map(at.w, w_box)
            launch_kernel(stream, maps + at)

        return Bound(launch)
