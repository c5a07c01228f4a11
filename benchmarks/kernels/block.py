"""A model's block without attention, against CUTLASS with Triton glue. Needs nvcc and PyTorch.

python -m benchmarks.kernels.block [MODEL]

Ours is rotated. The peer's glue is joined: each norm, and the gate, is one kernel with its
quantisation. `apart` is lttune's GEMMs with that glue. The queries stand in for attention's output.
`one_gemm` reads as many weights without a seam, which no kernel for a chain of layers could beat.
"""

import sys
from functools import partial

import torch
import triton
import triton.language as tl

import lttune
from benchmarks import harness
from benchmarks.peers import native, vllm_peers
from benchmarks.torch_graphs import race_graphs
from lttune.core.scheme import WIDE_ROTATION
from lttune.workloads.models import model_layers

MS, BLOCKS, EPS = (1, 16, 128, 2048), 4, 1e-5
MODEL = "llama-3.1-8b"


@triton.jit
def _glue(
    x,
    stride,
    residual,
    weight,
    sums,
    values,
    scales,
    eps,
    K: tl.constexpr,
    KIND: tl.constexpr,
    WIDTH: tl.constexpr,
):
    row, at = tl.program_id(0), tl.arange(0, WIDTH)
    inside = at < K
    y = tl.load(x + row * stride + at, inside, 0).to(tl.float32)
    if KIND == "norm":
        y = (y + tl.load(residual + row * K + at, inside, 0)).to(tl.bfloat16)
        tl.store(sums + row * K + at, y, inside)
        y = y.to(tl.float32)
        y = y * tl.rsqrt(tl.sum(y * y) / K + eps) * tl.load(weight + at, inside, 0)
    elif KIND == "gate":
        y = y * tl.sigmoid(y) * tl.load(x + row * stride + K + at, inside, 0)
    scale = tl.max(tl.abs(y)) / 127
    tl.store(
        values + row * K + at, tl.extra.cuda.libdevice.rint(y * (1 / scale)).to(tl.int8), inside
    )
    tl.store(scales + row, scale)


def glue(kind, x, residual=None, weight=None):
    m, k = len(x), x.shape[1] // (2 if kind == "gate" else 1)
    values, scales = x.new_empty((m, k), dtype=torch.int8), x.new_empty(m, dtype=torch.float32)
    sums, width = None if residual is None else torch.empty_like(x), triton.next_power_of_2(k)
    warps = min(32, width // (256 if m <= 128 else 1024))
    arrays = x, x.stride(0), residual, weight, sums, values, scales
    _glue[m,](*arrays, EPS, k, kind, width, num_warps=warps)
    return values, scales, sums


def cutlass(dependent_launch, x, w, w_scale, x_scale, out):
    addresses = (array.data_ptr() for array in (x, w, out, w_scale, x_scale))
    sizes, stream = (*x.shape, len(w)), torch.cuda.current_stream().cuda_stream
    if status := native.cutlass_gemm_dequant(dependent_launch)(*addresses, *sizes, stream):
        raise SystemExit(f"CUTLASS failed with status {status}")


def peer_block(gemm, layers, norm, x, residual):
    def linear(index, values, scales, _=None):
        out = x.new_empty(len(x), len(layers[index][0]))
        gemm(values, *layers[index], x_scale=scales, out=out)
        return out

    *normed, residual = glue("norm", x, residual, norm)
    attended = linear(1, *glue("plain", linear(0, *normed)[:, : layers[1][0].shape[1]]))
    *normed, residual = glue("norm", attended, residual, norm)
    return linear(3, *glue("gate", linear(2, *normed))), residual


def own_block(gemm, rotate, layers, norm, x, residual):
    def linear(index, values, scales, **options):
        return gemm(values, *layers[index], x_scale=scales, **options)

    options = {"rotate": rotate, "constant_weights": True}
    quantize = partial(lttune.quantize, **options)
    norm_quantize = partial(lttune.norm_quantize, norm_weight=norm, eps=EPS, **options)
    *normed, residual = norm_quantize(x, residual=residual)
    attended = linear(1, *quantize(linear(0, *normed)[:, : layers[1][0].shape[1]]))
    *normed, residual = norm_quantize(attended, residual=residual)
    return linear(3, *quantize(linear(2, *normed, gate="silu"))), residual


def chained(block, weights, x):
    """`weights` has each block's layers and its norm's weight."""
    residual = x
    for layers, norm in weights:
        x, residual = block(layers, norm, x, residual)
    return x


def floats(*shape):
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def random_weights(sizes, rotate):
    """The same floats on every call. No block shares any, so none are left in the L2."""
    torch.manual_seed(0)
    return [
        (
            [lttune.quantize(floats(n, k) / k**0.5, rotate=rotate) for k, n in sizes],
            1 + floats(sizes[0][0]) / 10,
        )
        for _ in range(BLOCKS)
    ]


def tuned_gemm(shapes):
    cache = lttune.tune(shapes, op="gemm_dequant", constant_weights=True)
    return partial(lttune.gemm_dequant, constant_weights=True, cache=cache)


def one_gemm(gemm, weights, x):
    for w, w_scale in weights:
        gemm(x, w, w_scale)


def print_timeline(run):
    """Of the third block. A kernel starts, and waits, long before the one ahead of it ends."""
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        run()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        graph.replay()
        graph.replay()
        torch.cuda.synchronize()
    events = profile.profiler.kineto_results.events()
    spans = [(e.end_ns(), e.start_ns(), e.name()) for e in events if e.device_type().name == "CUDA"]
    (before, *_), *block = sorted(spans)[-17:-8]
    for end, start, name in block:
        print(f"{name:10} from {(start - before) / 1e3:6.1f} to {(end - before) / 1e3:6.1f} us")


def main(model=MODEL):
    print(harness.machine())
    sizes = model_layers(model)
    hidden = sizes[0][0]
    all_rows = sum(k * n for k, n in sizes) // hidden
    whole_shapes = [(m, hidden, all_rows) for m in MS[:2]]
    ours = tuned_gemm(harness.model_shapes(model, MS) + whole_shapes)
    plain, rotated = (random_weights(sizes, rotate) for rotate in (False, WIDE_ROTATION))
    whole = [lttune.quantize(floats(all_rows, hidden)) for _ in range(BLOCKS)]
    gemms = {
        "apart": ours,
        "cutlass": partial(cutlass, False),
        "cutlass_dependent": partial(cutlass, True),
    }
    gemms |= {"vllm": vllm_peers.scaled_mm} if vllm_peers.IS_INSTALLED else {}
    blocks = {"lttune": (partial(own_block, ours, WIDE_ROTATION), rotated)}
    blocks |= {name: (partial(peer_block, gemm), plain) for name, gemm in gemms.items()}
    results = {}
    for m in MS:
        x = floats(m, hidden)
        firsts = {name: chained(block, weights[:1], x) for name, (block, weights) in blocks.items()}
        harness.check_close(firsts, 0.1)
        sides = {name: partial(chained, *given, x) for name, given in blocks.items()}
        if m in MS[:2]:
            sides["one_gemm"] = partial(one_gemm, ours, whole, lttune.quantize(x)[0])
        results[m] = {name: us / BLOCKS for name, us in race_graphs(sides).items()}
        results[m]["floor"] = sum(harness.gemm_floor_us(m, k, n) for k, n in sizes)
        harness.print_row((m, hidden, hidden), results[m], with_header=True)
    for peer in gemms:
        harness.print_speedup(results, "lttune", peer)
    print_timeline(partial(chained, *blocks["lttune"], floats(MS[1], hidden)))


if __name__ == "__main__":
    main(*sys.argv[1:])
