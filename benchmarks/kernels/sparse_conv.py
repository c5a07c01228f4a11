"""gather_gemm_scatter against gather, cuBLAS GEMM and scatter-add for each group. Needs PyTorch.

python -m benchmarks.kernels.sparse_conv

The layers are those on which Paddle measured its own fusion. The baseline has two forms: on
PyTorch's index_select and index_add_, and on the kernels of group_rows.cu. float32 is not TF32.
The floor is the time to move x, w, y and one index for each pair through memory once.
"""

import math
import statistics
import time
from functools import cache, partial

import cupy
import numpy
import torch

import lttune
from benchmarks import harness
from benchmarks.peers import native
from tests.voxels import Layer, surface_points

SUBMANIFOLD = partial(Layer, submanifold=True)
# Channels in and out, points, and the layer.
LAYERS = (
    (4, 16, 136000, SUBMANIFOLD((41, 1600, 1408))),
    (16, 16, 136000, SUBMANIFOLD((41, 1600, 1408))),
    (16, 32, 136000, Layer((41, 1600, 1408), stride=(2, 2, 2), padding=(1, 1, 1))),
    (32, 32, 220939, SUBMANIFOLD((21, 800, 704))),
    (32, 64, 220939, Layer((21, 800, 704), stride=(2, 2, 2), padding=(1, 1, 1))),
    (64, 64, 146376, SUBMANIFOLD((11, 400, 352))),
    (64, 64, 146376, Layer((11, 400, 352))),
    (64, 64, 65421, SUBMANIFOLD((5, 200, 176), stride=(2, 2, 2), padding=(0, 1, 1))),
    (64, 64, 65421, SUBMANIFOLD((5, 200, 176))),
    (64, 64, 65421, Layer((5, 200, 176), kernel=(3, 1, 1), stride=(2, 1, 1))),
)
C_TYPES = {torch.float16: "__half", torch.float32: "float", torch.float64: "double"}


@cache
def row_module(dtype, channels):
    width = min(channels, 16 // dtype.itemsize)
    macros = {"FLOAT": C_TYPES[dtype], "WIDTH": width, "PIECES": channels // width}
    source = (native.HERE / "group_rows.cu").read_text()
    options = tuple(f"-D{name}={value}" for name, value in macros.items())
    return cupy.RawModule(code=source, options=options), macros["PIECES"]


def move_rows(name, to, source, rows):
    module, pieces = row_module(to.dtype, to.shape[1])
    addresses = (numpy.uint64(each.data_ptr()) for each in (to, source, rows))
    blocks = math.ceil(len(rows) * pieces / 256)
    module.get_function(name)((blocks,), (256,), (*addresses, numpy.int32(len(rows))))


def unfused(x, y, groups, gathered, products, on_own_kernels, w):
    y.zero_()
    for weights, (gather, scatter) in zip(w, groups, strict=True):
        if count := len(gather):
            if on_own_kernels:
                move_rows("gather", gathered, x, gather)
            else:
                torch.index_select(x, 0, gather, out=gathered[:count])
            torch.mm(gathered[:count], weights, out=products[:count])
            if on_own_kernels:
                move_rows("scatter_add", y, products, scatter)
            else:
                y.index_add_(0, scatter, products[:count])


def race_layer(k, n, in_rows, out_rows, groups, book, dtype):
    counts = [len(gather) for gather, _ in groups]
    tuned = lttune.tune([(sum(counts), k, n)], dtype=dtype, groups=len(groups))
    x = torch.randn(in_rows, k, dtype=dtype, device="cuda")
    w, y = x.new_empty(len(groups), k, n).normal_(), x.new_empty(out_rows, n)
    buffers = x.new_empty(max(counts), k), x.new_empty(max(counts), n)
    sides = {
        "lttune": partial(lttune.gather_gemm_scatter, x, rules=book, out=y, cache=tuned),
        "untuned": partial(lttune.gather_gemm_scatter, x, rules=book, out=y),
        "unfused": partial(unfused, x, y, groups, *buffers, True),
        "unfused_torch": partial(unfused, x, y, groups, *buffers, False),
    }
    expected = sides["lttune"](w).double().clone()
    for name, side in sides.items():
        y.fill_(math.nan)
        side(w)
        if not (y - expected).norm() < 20 * torch.finfo(dtype).eps * expected.norm():
            raise SystemExit(f"{name} disagrees with lttune")
    floor_us = harness.floor_us(x.nbytes + w.nbytes + y.nbytes + 4 * sum(counts), 0)
    return harness.race(sides, [w], rounds=9) | {"floor": floor_us}


def timed_rulebook(*arguments, **sizes):
    seconds = []
    for _ in range(9):
        torch.cuda.synchronize()
        started = time.perf_counter()
        made = lttune.Rulebook(*arguments, **sizes)
        seconds.append(time.perf_counter() - started)
        book = made  # The last one is freed outside the time.
    return book, 1e3 * statistics.median(seconds)


def main():
    print(harness.machine())
    results = {dtype: {} for dtype in C_TYPES}
    for number, (k, n, in_rows, layer) in enumerate(LAYERS, 1):
        *pairs, counts, outputs = layer.rules(surface_points(layer.grid, in_rows))
        gather, scatter = (torch.tensor(rows, dtype=torch.int32, device="cuda") for rows in pairs)
        book, ms = timed_rulebook(gather, scatter, counts, in_rows=in_rows, out_rows=len(outputs))
        print(f"layer {number}: {len(gather)} pairs, {len(outputs)} outputs, rulebook {ms:.2f} ms")
        groups = list(zip(gather.split(counts), scatter.split(counts), strict=True))
        for dtype, found in results.items():
            found[number] = race_layer(k, n, in_rows, len(outputs), groups, book, dtype)
            found[number]["with_rulebook"] = found[number]["lttune"] + 1e3 * ms
            times = ", ".join(f"{name} {us:.1f}" for name, us in found[number].items())
            print(f"  {dtype}: {times} us", flush=True)
    for dtype, found in results.items():
        print(dtype)
        for peer in ("unfused", "unfused_torch", "untuned", "floor"):
            harness.print_speedup(found, "lttune", peer)
        harness.print_speedup(found, "with_rulebook", "unfused")


if __name__ == "__main__":
    with harness.torch_on_stream():
        main()
