"""How a plan of cuda_src/gemm/hopper.cu divides a call, and roughly how long that takes."""

import math
from typing import NamedTuple

from lttune.core.call import Call
from lttune.core.dtypes import FP8
from lttune.cuda.driver import Gpu
from lttune.kernels import ring
from lttune.kernels.family import Params

# From this M on, a layer runs into the power limit. A plan without multicast can then lose a
# tenth, though it leads in a short race.
MULTICAST_M = 1024


class Layout(NamedTuple):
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


def ring_bytes(call: Call, p: Params) -> int:
    return min(1024 * p["pipeline_kib"], ring.free_bytes(call, p))


def patches(call: Call, p: Params) -> tuple[int, int]:
    """Along M and along N. A patch is the tiles of one cluster."""
    tokens, channels = p["tile_m"] * p["cluster_m"], p["tile_n"] * p["cluster_n"]
    return math.ceil(call.m / tokens), math.ceil(call.n / channels)


def lay_out(call: Call, p: Params) -> Layout:
    tile_m, tile_n, split_k = p["tile_m"], p["tile_n"], p["split_k"]
    # TMA's swizzle repeats every 8 rows, and each block of a cluster loads an equal slice.
    slice_rows = 8 * p["cluster_n"]
    x_rows = min(tile_m, math.ceil(call.m / slice_rows) * slice_rows)
    stage_bytes = (x_rows + tile_n) * p["tile_k"]
    overread_bytes = max(0, tile_m - x_rows - tile_n) * ring.BOX_K
    stages = min(ring.MAX_STAGES, (ring_bytes(call, p) - overread_bytes) // stage_bytes)
    inbox_bytes = 4 * tile_m * tile_n if split_k > 1 else 0
    return Layout(
        *patches(call, p),
        cluster=p["cluster_m"] * p["cluster_n"] * split_k,
        steps=math.ceil(call.k / (p["tile_k"] * split_k)),
        x_rows=x_rows,
        stages=stages,
        shared_bytes=max(stages * stage_bytes + overread_bytes, inbox_bytes),
    )


def _mma_cycles(call: Call, p: Params) -> float:
    """Of a step. Narrow MMAs miss the full rate, sooner if one warpgroup issues them at a time."""
    multiplies, columns = 4096, p["tile_m" if p["swapped"] else "tile_n"]
    paid_columns = max(columns, 128 if p["pingpong"] else (columns + 64) / 2)
    mma = p["tile_m"] * p["tile_n"] * p["tile_k"] / multiplies * paid_columns / columns
    # With fp8, the tensor cores wait while a lone warpgroup adds up its partial sums.
    return mma * (1.8 if call.dtype == FP8 and p["groups"] == 1 else 1)


def _from_an_empty_ring(gpu: Gpu, call: Call, p: Params, layout: Layout, memory: float) -> float:
    l2_bytes, outputs, shortest_step, split = 80, 18, 230, 1600
    mma, area = _mma_cycles(call, p), p["tile_m"] * p["tile_n"]
    loads = (layout.x_rows + p["tile_n"] / p["cluster_m"]) * p["tile_k"] / l2_bytes
    step = max(mma, loads, shortest_step) + 0.035 * min(mma, loads)
    tile = layout.steps * step + (0 if p["pingpong"] else area / outputs)
    work = math.ceil(layout.blocks / gpu.sm_count) * tile
    reduction = split + area / 8 if p["split_k"] > 1 else 0
    return max(work, memory) + 0.22 * min(work, memory) + reduction


def _from_a_full_ring(gpu: Gpu, call: Call, p: Params, layout: Layout, memory: float) -> float:
    """Memory is busy under every plan. They differ in how fast a block catches up with it."""
    w_bytes, outputs, shortest_step, split, crowding = 333, 4, 270, 680, 3400
    area, waves = p["tile_m"] * p["tile_n"], math.ceil(layout.blocks / gpu.sm_count)
    loads = p["tile_n"] * p["tile_k"] * (1 + 1 / p["cluster_m"]) / w_bytes
    step = max(_mma_cycles(call, p), shortest_step) + loads
    tile = layout.steps * step + (0 if p["pingpong"] else area / outputs)
    reduction = split + area / 3.5 if p["split_k"] > 1 else 0
    # The next kernels start on the SMs that the last wave leaves free.
    is_crowded = 7 * (waves * gpu.sm_count - layout.blocks) < gpu.sm_count
    return memory + waves * tile + reduction + crowding * is_crowded


def cycles(gpu: Gpu, call: Call, p: Params) -> float:
    """A rough time, good only for ranking. The rates are for one cycle of one SM."""
    layout, memory = lay_out(call, p), call.n * call.k / (0.975 * gpu.memory_bytes_per_cycle)
    starts_early = call.constant_weights and call.m < MULTICAST_M
    estimate = _from_a_full_ring if starts_early else _from_an_empty_ring
    # Over several waves and rows of tiles, a lone warpgroup falls further behind two.
    is_lone = p["groups"] == 1 and call.m > 128 and layout.blocks > gpu.sm_count
    return estimate(gpu, call, p, layout, memory) * (1.15 if is_lone else 1)
