"""Timing a model's linear layers on the GPU, in bfloat16, in fp8 and in lttune's int8.

Each side goes from bfloat16 to bfloat16, so the 8-bit ones include one kernel that quantises x.
For each shape, a side is a CUDA graph that calls several layers with weights of their own. The
graphs take turns in a shuffled order, and L2 is emptied before each, so all weights are cold.
No side joins layers that read the same input, such as q, k and v.
"""

import random
import statistics
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from lttune.check.findings import Timing
from lttune.cuda import driver
from lttune.runtime.glue import quantize
from lttune.runtime.ready import waiting
from lttune.torch import Int8Linear

MS = (1, 16, 128, 2048)
_ROUNDS = 9
# A graph has this many weights, within these counts of layers, so that its launch counts little.
_GRAPH_WEIGHTS, _MIN_LAYERS, _MAX_LAYERS = 2**28, 2, 32
_FLUSH_L2_MULTIPLE = 4

_Layer = Callable[[Tensor], Tensor]


class Shape(NamedTuple):
    k: int
    n: int
    has_bias: bool


def _float_layer(shape: Shape) -> nn.Linear:
    layer = nn.Linear(*shape, device="cuda", dtype=torch.bfloat16).requires_grad_(False)
    layer.weight.normal_(std=shape.k**-0.5)
    return layer


def fp8_layer(layer: nn.Linear) -> _Layer:
    """PyTorch's GEMM, with a scale for each row of x and of w."""
    w, w_scale = quantize(layer.weight.detach(), dtype="fp8")

    def run(x: Tensor) -> Tensor:
        values, x_scale = quantize(x, dtype="fp8")
        scales = x_scale.view(-1, 1), w_scale.view(1, -1)
        return torch._scaled_mm(
            values, w.T, *scales, bias=layer.bias, out_dtype=x.dtype, use_fast_accum=True
        )

    return run


def why_no_fp8(shapes: Sequence[Shape]) -> str:
    """Empty if it can run all these shapes."""
    if torch.cuda.get_device_capability() < (8, 9):
        return "this GPU has none"
    if any(shape.k % 16 or shape.n % 16 for shape in shapes):
        return "PyTorch needs each K and N to be a multiple of 16"
    shape = Shape(128, 128, any(shape.has_bias for shape in shapes))
    try:
        fp8_layer(layer := _float_layer(shape))(layer.weight.detach())
    except RuntimeError as error:  # Which GPUs have row scales depends on PyTorch's build.
        return f"PyTorch says: {str(error).splitlines()[0]}"
    return ""


def _captured(layers: Sequence[_Layer], x: Tensor) -> torch.cuda.CUDAGraph:
    with waiting():
        layers[0](x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for layer in layers:
            layer(x)
    graph.replay()  # The first launch also uploads it.
    return graph


def _race(sides: dict[str, list[_Layer]], x: Tensor, flush: Tensor) -> dict[str, float]:
    """Microseconds for one layer. The host never waits, so the GPU does not wait for it."""
    graphs = {name: _captured(layers, x) for name, layers in sides.items()}
    events: dict[str, list[list[torch.cuda.Event]]] = {name: [] for name in sides}
    for _ in range(_ROUNDS):
        for name in random.sample(list(sides), len(sides)):
            start, stop = pair = [torch.cuda.Event(enable_timing=True) for _ in range(2)]
            flush.sum()  # A write would leave lines that the layers must wait to evict.
            start.record()
            graphs[name].replay()
            stop.record()
            events[name].append(pair)
    torch.cuda.synchronize()
    return {
        name: 1e3 * statistics.median(a.elapsed_time(b) for a, b in pairs) / len(sides[name])
        for name, pairs in events.items()
    }


def time_layers(
    counts: Counter[Shape], rotate: bool, with_fp8: bool, tell: Callable[[float], None]
) -> list[Timing]:
    """`counts` has the calls of one forward pass. `tell` gets the share that is done."""
    flush = torch.zeros(_FLUSH_L2_MULTIPLE * driver.current_gpu().l2_bytes // 4, device="cuda")
    totals: dict[int, dict[str, float]] = {m: {} for m in MS}
    for done, (shape, count) in enumerate(counts.items()):
        copies = min(max(_GRAPH_WEIGHTS // (shape.k * shape.n), _MIN_LAYERS), _MAX_LAYERS)
        floats = [_float_layer(shape) for _ in range(copies)]
        sides: dict[str, list[_Layer]] = {
            "bf16": [*floats],
            "int8": [Int8Linear.from_linear(layer, rotate=rotate) for layer in floats],
        }
        if with_fp8:
            sides["fp8"] = [*map(fp8_layer, floats)]
        for step, (m, total) in enumerate(totals.items()):
            tell((done + step / len(MS)) / len(counts))
            x = torch.randn(m, shape.k, device="cuda", dtype=torch.bfloat16)
            for name, time_us in _race(sides, x, flush).items():
                total[name] = total.get(name, 0) + count * time_us
    return [Timing(m, us["bf16"], us.get("fp8"), us["int8"]) for m, us in totals.items()]
