"""A Llama-3.1-8B block's linear layers under a CUDA graph.

python -m benchmarks.runtimes.torch_layers
"""

import tempfile
from functools import partial

import torch
from torch import nn

import lttune.torch
from benchmarks import harness
from benchmarks.torch_graphs import race_graphs
from lttune.workloads.models import model_layers

MS, BLOCKS = (1, 16, 64, 2048), 2


def int_mm_linear(x, weight, weight_scale):
    m = len(x)
    scale = x.float().abs().amax(dim=1, keepdim=True) / 127
    values = (x / scale).round().to(torch.int8)
    if m <= 16:  # It refuses so few rows.
        values = nn.functional.pad(values, (0, 0, 0, 32 - m))
    return (torch._int_mm(values, weight.T)[:m] * weight_scale * scale).to(x.dtype)


def int_mm_block(layers, inputs):
    pairs = zip(layers, inputs, strict=True)
    return [int_mm_linear(x, layer.weight.qdata, layer.weight.scale) for layer, x in pairs]


def plain_block(layers, inputs):
    return [layer(x) for layer, x in zip(layers, inputs, strict=True)]


def run_blocks(run, blocks, inputs):
    return [run(block, inputs) for block in blocks]


def stack(folder):
    sizes = model_layers("llama-3.1-8b")
    linear = partial(nn.Linear, bias=False, device="cuda", dtype=torch.bfloat16)
    bf16 = [[linear(k, n) for k, n in sizes] for _ in range(BLOCKS)]
    int8 = [[lttune.torch.convert(layer) for layer in block] for block in bf16]
    unrotated = [[lttune.torch.convert(layer, rotate=False) for layer in block] for block in bf16]
    lttune.torch.tune(nn.ModuleList(map(nn.ModuleList, int8)), f"{folder}/cache.csv", m=MS)
    compiled = torch.compile(int_mm_block, dynamic=False, fullgraph=True)

    print("microseconds for one block's four layers")
    results = {}
    for m in MS:
        inputs = [torch.randn(m, k, device="cuda", dtype=torch.bfloat16) for k, _ in sizes]
        sides = {
            "lttune": partial(run_blocks, plain_block, int8, inputs),
            "bf16": partial(run_blocks, plain_block, bf16, inputs),
            "compiled_int_mm": partial(run_blocks, compiled, unrotated, inputs),
        }
        ours = sides["lttune"]()[0][0]
        for name, side in sides.items():
            if not (side()[0][0] - ours).norm() < 0.03 * ours.norm():
                raise SystemExit(f"{name} disagrees with lttune at M={m}")
        results[m] = {name: us / BLOCKS for name, us in race_graphs(sides).items()}
        print(f"M={m}:", ", ".join(f"{n} {us:.1f}" for n, us in results[m].items()), flush=True)
    for peer in ("bf16", "compiled_int_mm"):
        harness.print_speedup(results, "lttune", peer)


if __name__ == "__main__":
    print(harness.machine())
    with torch.no_grad(), tempfile.TemporaryDirectory() as temporary:
        stack(temporary)
