"""gemm_dequant by way of cuBLASLt, which cannot dequantise: int32 sums, then a second kernel."""

import math

from lttune.core.call import FULL_ALIGNMENT, TERMS, Call, Operands
from lttune.core.dtypes import ITEM_BYTES
from lttune.core.plan import Fit, LtPlan
from lttune.core.slicing import row_slices
from lttune.cuda.functions import Function
from lttune.cuda.machine import Machine
from lttune.cuda.nvrtc import Build
from lttune.kernels.binding import Bound, aligned, bind_gemm, gemm_build
from lttune.ops.dense import lt_plans

# A larger problem is done in slices of rows, so that the sums take no more than this.
MAX_SUMS_BYTES = 256 * 2**20
# Slices start on a multiple of this many rows, which keeps their addresses as aligned as row 0.
_ROW_MULTIPLE = 256
_THREADS, _ROWS_PER_BLOCK = 128, 4  # As in dequant.cu.


def _slices(call: Call) -> list[slice]:
    rows = max(1, MAX_SUMS_BYTES // (4 * call.n * _ROW_MULTIPLE)) * _ROW_MULTIPLE
    return row_slices(call.m, call.n, rows * call.n)


def slice_calls(call: Call) -> list[Call]:
    """The calls for cuBLASLt: a full slice, and the rest if any."""
    sums = call._replace(
        out_dtype="int32", out_stride=call.n, out_alignment_bytes=FULL_ALIGNMENT, terms=(), gate=""
    )
    return [
        sums._replace(m=m, activation="")
        for m in dict.fromkeys(s.stop - s.start for s in _slices(call))
    ]


def sums_bytes(call: Call) -> int:
    """The scratch memory that comes before cuBLASLt's workspace."""
    return aligned(4 * slice_calls(call)[0].m * call.n)


def build(call: Call) -> Build:
    return gemm_build(call, "gemm/dequant")


def fit(machine: Machine, call: Call, plan: LtPlan) -> Fit | None:
    fits = [lt_plans.fit(machine, part, plan) for part in slice_calls(call)]
    return max(filter(None, fits), key=lambda fit: fit.workspace_bytes) if all(fits) else None


def bind(machine: Machine, call: Call, plan: LtPlan) -> Bound:
    item_bytes, workspace_at = ITEM_BYTES[call.out_dtype], sums_bytes(call)
    dequant = Function(machine.gpu, build(call), _THREADS, dependent=call.constant_weights)
    blocks_n, steps = math.ceil(call.channels * item_bytes / (16 * _THREADS)), {}
    for part in slice_calls(call):
        blocks = blocks_n * math.ceil(part.m / _ROWS_PER_BLOCK)
        second = bind_gemm(dequant, blocks, call._replace(m=part.m))
        steps[part.m] = lt_plans.bind(machine, part, plan), second
    slices = [(rows.start, *steps[rows.stop - rows.start]) for rows in _slices(call)]
    row_bytes = {
        t.name: t.stride * ITEM_BYTES[t.dtype] for t in call.terms if TERMS[t.name].is_per_token
    }
    row_bytes |= {"x": call.x_stride, "out": call.out_stride * item_bytes}

    def launch(stream: int, first: Operands[int], sums: int) -> None:
        for row, matmul, dequantize in slices:
            at = first._replace(**{n: getattr(first, n) + row * b for n, b in row_bytes.items()})
            matmul.launch(stream, at._replace(out=sums), sums + workspace_at)
            dequantize.launch(stream, at._replace(x=sums), 0)

    return Bound(launch, workspace_at + max(matmul.scratch_bytes for matmul, _ in steps.values()))
