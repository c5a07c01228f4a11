"""A Llama-3.1-8B block without attention, against CUTLASS with Triton glue. Needs nvcc and PyTorch.

python -m benchmarks.kernels.block

The peer's glue is joined: each norm, and the gate, is one kernel with its quantisation. `apart` is
lttune's GEMMs with that glue. The queries stand in for attention's output.
"""

from functools import partial

import torch
import triton
import triton.language as tl

import lttune
from benchmarks import harness
from benchmarks.peers import native, vllm_peers
from benchmarks.torch_graphs import race_graphs
from lttune.workloads.models import model_layers

MS, BLOCKS, EPS = (1, 16, 128, 2048), 4, 1e-5
LAYERS = model_layers("llama-3.1-8b")
HIDDEN = LAYERS[0][0]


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
    attended = linear(1, *glue("plain", linear(0, *normed)[:, :HIDDEN]))
    *normed, residual = glue("norm", attended, residual, norm)
    return linear(3, *glue("gate", linear(2, *normed))), residual


def own_block(gemm, layers, norm, x, residual, rotate=False):
    def linear(index, values, scales, **options):
        return gemm(values, *layers[index], x_scale=scales, **options)

    options = {"rotate": rotate, "constant_weights": True}
    quantize = partial(lttune.quantize, **options)
    norm_quantize = partial(lttune.norm_quantize, norm_weight=norm, eps=EPS, **options)
    *normed, residual = norm_quantize(x, residual=residual)
    attended = linear(1, *quantize(linear(0, *normed)[:, :HIDDEN]))
    *normed, residual = norm_quantize(attended, residual=residual)
    return linear(3, *quantize(linear(2, *normed, gate="silu"))), residual


def chained(block, x):
    residual = x
    for _ in range(BLOCKS):
        x, residual = block(x, residual)


def floats(*shape):
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def tuned_block(ms):
    """lttune's GEMM, and the layers and the norm's weight."""
    cache = lttune.tune(harness.model_shapes(ms=ms), op="gemm_dequant", constant_weights=True)
    layers = [lttune.quantize(floats(n, k) / k**0.5) for k, n in LAYERS]
    gemm = partial(lttune.gemm_dequant, constant_weights=True, cache=cache)
    return gemm, layers, 1 + floats(HIDDEN) / 10


def main():
    print(harness.machine())
    ours, *given = tuned_block(MS)
    gemms = {
        "apart": ours,
        "cutlass": partial(cutlass, False),
        "cutlass_dependent": partial(cutlass, True),
    }
    gemms |= {"vllm": vllm_peers.scaled_mm} if vllm_peers.IS_INSTALLED else {}
    blocks = {"lttune": partial(own_block, ours, *given)}
    blocks |= {name: partial(peer_block, gemm, *given) for name, gemm in gemms.items()}
    results = {}
    for m in MS:
        x = floats(m, HIDDEN)
        harness.check_close({name: block(x, x)[0] for name, block in blocks.items()}, 0.1)
        times = race_graphs({name: partial(chained, block, x) for name, block in blocks.items()})
        results[m] = {name: us / BLOCKS for name, us in times.items()}
        harness.print_row((m, HIDDEN, HIDDEN), results[m], with_header=m == MS[0])
    for peer in gemms:
        harness.print_speedup(results, "lttune", peer)


if __name__ == "__main__":
    main()
