"""The launch of cuda_src/operands/realign.cu, which lets the GEMM kernels take any rows."""

import math

from lttune.core.call import FULL_ALIGNMENT, Call, Operands
from lttune.core.scheme import ROW_BYTES, padded_length
from lttune.cuda.driver import Gpu
from lttune.cuda.functions import Function
from lttune.cuda.nvrtc import Build
from lttune.kernels.binding import Bound, aligned

BUILD = Build("operands/realign")
_THREADS = 256


def copied(call: Call) -> list[str]:
    """The int8 inputs whose rows do not start on 16 bytes, overlap or descend."""
    if call.inputs_are_aligned or not call.k or call.dtype != "int8":
        return []
    rows = (
        ("x", call.x_stride, call.x_alignment_bytes),
        ("w", call.w_stride, call.w_alignment_bytes),
    )
    return [name for name, stride, start in rows if (stride | start) % ROW_BYTES or stride < call.k]


def after_copying(call: Call) -> Call:
    """The call that is left for the GEMM kernel."""
    names, stride = copied(call), padded_length(call.k)
    if "x" in names:
        call = call._replace(x_stride=stride, x_alignment_bytes=FULL_ALIGNMENT)
    if "w" in names:
        call = call._replace(w_stride=stride, w_alignment_bytes=FULL_ALIGNMENT)
        call = call._replace(constant_weights=False)
    return call


def _rows(call: Call, name: str) -> tuple[int, int]:
    """Their count and their stride."""
    return (call.m, call.x_stride) if name == "x" else (call.n, call.w_stride)


def scratch_bytes(call: Call) -> int:
    return sum(aligned(_rows(call, name)[0] * padded_length(call.k)) for name in copied(call))


def bind(gpu: Gpu, call: Call, gemm: Bound) -> Bound:
    """Put the copies in front of a GEMM that is bound to `after_copying(call)`."""
    function, copies, end = Function(gpu, BUILD, _THREADS, dependent=True), [], 0
    for name in copied(call):
        rows, stride = _rows(call, name)
        size_bytes = rows * padded_length(call.k)
        blocks = math.ceil(size_bytes / (ROW_BYTES * _THREADS))
        fields = {"stride": stride, "rows": rows, "k": call.k}
        copies.append((name, end, function.launcher(blocks, ("from", "to"), fields)))
        end += aligned(size_bytes)

    def launch(stream: int, at: Operands[int], scratch: int) -> None:
        for name, offset, copy in copies:
            copy(stream, (getattr(at, name), scratch + offset))
            at = at._replace(**{name: scratch + offset})
        gemm.launch(stream, at, scratch + end)

    return Bound(launch, end + gemm.scratch_bytes)
