"""The launch of cuda_src/operands/sum_choices.cu."""

import math
from typing import NamedTuple

from lttune.cuda.driver import Gpu
from lttune.cuda.functions import Function, Launcher
from lttune.cuda.nvrtc import Build
from lttune.kernels.quantize import PIECE, load_width

_THREADS = 128  # As in sum_choices.cu.


class SumCall(NamedTuple):
    """From y [tokens * top_k, N] and weights [tokens, top_k] to [tokens, N]."""

    tokens: int
    top_k: int
    n: int
    dtype: str
    y_stride: int
    y_alignment_bytes: int
    weight_dtype: str
    token_stride: int
    choice_stride: int


def build(call: SumCall) -> Build:
    width = load_width(call.dtype, call.y_alignment_bytes, call.n, call.y_stride)
    dtypes = {"in_dtype": call.dtype, "weight_dtype": call.weight_dtype}
    return Build.of("operands/sum_choices", width=width, **dtypes)


def bind(gpu: Gpu, call: SumCall) -> Launcher:
    names = "y_stride", "token_stride", "choice_stride", "n", "top_k"
    blocks = call.tokens * math.ceil(call.n / (_THREADS * PIECE))
    function = Function(gpu, build(call), _THREADS, dependent=True)
    return function.launcher(blocks, ("y", "weights", "out"), {n: getattr(call, n) for n in names})
