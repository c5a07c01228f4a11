"""The launch of cuda_src/operands/quantize.cu."""

import math
from collections.abc import Callable, Sequence

from lttune.core.dtypes import ITEM_BYTES
from lttune.cuda.driver import Gpu
from lttune.cuda.functions import Function
from lttune.cuda.nvrtc import Build

_HELD, _MAX_THREADS = 4, 1024  # As in quantize.cu.


def build(dtype: str, is_aligned: bool) -> Build:
    return Build.of(
        "operands/quantize", in_dtype=dtype, width=16 // ITEM_BYTES[dtype] if is_aligned else 1
    )


def bind(
    gpu: Gpu, m: int, k: int, stride: int, dtype: str, alignment_bytes: int
) -> Callable[[int, Sequence[int]], None]:
    """Return launch(stream, the addresses of x, values and scales)."""
    is_aligned = not (alignment_bytes | (k | stride) * ITEM_BYTES[dtype]) % 16
    loads = k * ITEM_BYTES[dtype] // 16 if is_aligned else k
    # A few rows end sooner on many threads each; many rows need more loads in flight instead.
    loads_per_thread = 1 if m <= gpu.sm_count else _HELD
    threads = min(_MAX_THREADS, 32 * max(1, math.ceil(loads / (32 * loads_per_thread))))
    function = Function(gpu, build(dtype, is_aligned), threads, dependent=True)
    return function.launcher(m, ("x", "values", "scales"), {"x_stride": stride, "k": k})
