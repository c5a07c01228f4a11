"""gemm_dequant by way of cuBLASLt, which cannot dequantise: int32 sums, then a second kernel."""

import math
from dataclasses import replace

from lttune.core.plan import LtPlan
from lttune.core.problem import ITEM_BYTES
from lttune.core.slicing import row_slices
from lttune.cuda.driver import Gpu
from lttune.cuda.kernels import Kernel
from lttune.cuda.lt.matmul import Geometry
from lttune.kernels.call import Addresses, Bound, Call, pack_addresses
from lttune.ops.dense import lt_plans

# A larger problem is done in slices of rows, so that the sums take no more than this.
MAX_SUMS_BYTES = 256 * 2**20
# Slices start on a multiple of this many rows, which keeps their addresses as aligned as row 0.
_ROW_MULTIPLE = 256
_THREADS, _ROWS_PER_BLOCK = 128, 4  # As in dequant.cu.


def _slices(g: Geometry) -> list[slice]:
    rows = max(1, MAX_SUMS_BYTES // (4 * g.n * _ROW_MULTIPLE)) * _ROW_MULTIPLE
    return row_slices(g.m, g.n, rows * g.n)


def slice_calls(call: Call) -> dict[int, Call]:
    """The calls for cuBLASLt, by their count of rows: a full slice, and the rest if any."""
    g = call.geometry
    counts = dict.fromkeys(rows.stop - rows.start for rows in _slices(g))
    sums = replace(g, y_stride=g.n, output_alignment_bytes=256)
    return {m: Call(replace(sums, m=m), "int32") for m in counts}


def sums_bytes(call: Call) -> int:
    """The scratch memory that comes before cuBLASLt's workspace, which starts on 256 bytes."""
    return math.ceil(4 * max(slice_calls(call)) * call.geometry.n / 256) * 256


def bind(gpu: Gpu, call: Call, plan: LtPlan) -> Bound | None:
    g, item_bytes = call.geometry, ITEM_BYTES[call.out_dtype]
    dequant = Kernel(gpu, call.build("gemm/dequant"), _THREADS, dependent=call.constant_weights)
    blocks_n = math.ceil(g.n * item_bytes / (16 * _THREADS))
    steps = {}
    for m, sums_call in slice_calls(call).items():
        if (matmul := lt_plans.bind(gpu, sums_call, plan)) is None:
            return None
        packed = replace(call, geometry=replace(g, m=m)).packed()
        steps[m] = matmul, dequant.launcher(blocks_n * math.ceil(m / _ROWS_PER_BLOCK)), packed
    slices = [(rows.start, *steps[rows.stop - rows.start]) for rows in _slices(g)]
    workspace_at = sums_bytes(call)

    def launch(stream: int, addresses: Addresses, sums: int) -> None:
        x, w, y, w_scale, x_scale, bias = addresses
        for row, matmul, dequantize, packed in slices:
            matmul.launch(stream, (x + row * g.x_stride, w, sums, 0, 0, 0), sums + workspace_at)
            y_rows = y + row * g.y_stride * item_bytes
            scales = x_scale and x_scale + 4 * row * call.epilogue.x_scale_stride
            dequantize(stream, pack_addresses(sums, 0, y_rows, w_scale, scales, bias) + packed)

    return Bound(launch, workspace_at + max(step[0].scratch_bytes for step in steps.values()))
