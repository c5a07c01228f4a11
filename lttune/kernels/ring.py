"""The room that cuda_src/gemm/ring.cuh takes, in shared memory and in registers."""

import math

from lttune.core.call import Call
from lttune.kernels.binding import tile_terms_bytes
from lttune.kernels.family import Params

# As in ring.cuh.
BOX_K, MAX_STAGES, MAX_SUM_REGISTERS = 128, 16, 192
_SHARED_KIB, _BARRIER_BYTES = 227, 512


def free_bytes(call: Call, p: Params, other_bytes: int = 0) -> int:
    """Two tiles' terms and the barriers come first, and the ring starts on a whole KiB."""
    terms_bytes = 2 * tile_terms_bytes(call, p["tile_m"], p["tile_n"])
    return 1024 * (_SHARED_KIB - math.ceil((terms_bytes + _BARRIER_BYTES + other_bytes) / 1024))


def sum_registers(call: Call, p: Params) -> int:
    sums = p["tile_m"] * p["tile_n"] // (128 * (1 if p["pingpong"] else p["groups"]))
    partial_sums = 0 if call.dtype == "int8" else p["tile_m" if p["swapped"] else "tile_n"] // 2
    return sums + partial_sums * (p["tile_k"] // BOX_K)
