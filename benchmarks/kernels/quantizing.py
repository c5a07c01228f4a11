"""What the wide rotation costs in a Llama-3.1-8B block. Needs PyTorch.

python -m benchmarks.kernels.quantizing

First the block's four quantising kernels on a long prompt, against their floor: the time of a copy
that reads and writes as many bytes. No input or output is in the L2 from the lap before. Then the
whole block without attention, with and without the rotation.
"""

from functools import partial

import torch

import lttune
from benchmarks import harness
from benchmarks.kernels.block import (
    BLOCKS,
    EPS,
    MODEL,
    chained,
    floats,
    own_block,
    random_weights,
    tuned_gemm,
)
from benchmarks.torch_graphs import race_graphs
from lttune.core.scheme import WIDE_ROTATION
from lttune.workloads.models import model_layers

PROMPT, LAPS, MS = 2048, 4, (1, 4, 16, 32, 64, 128, 512, 2048)
LAYERS = model_layers(MODEL)
ROTATIONS = {"unrotated": False, "rotated": WIDE_ROTATION}


def four_kernels():
    """Each as a function of `rotate`, and the bytes that they move together."""
    kernels, size_bytes = [], 0
    for place, (k, _) in enumerate(LAYERS):
        x, has_norm = floats(PROMPT, k), place % 2 == 0
        if has_norm:
            kernels.append(partial(lttune.norm_quantize, x, floats(k), EPS, residual=x.clone()))
        else:
            kernels.append(partial(lttune.quantize, x))
        size_bytes += x.numel() * (7 if has_norm else 3)
    return kernels, size_bytes


def against_the_floor():
    laps = [four_kernels() for _ in range(LAPS)]
    size_bytes = laps[0][1]
    source, target = floats(2, LAPS * size_bytes // 4)

    def run(rotate):
        return [kernel(rotate=rotate) for kernels, _ in laps for kernel in kernels]

    sides = {name: partial(run, rotate) for name, rotate in ROTATIONS.items()}
    times = race_graphs(sides | {"floor": partial(target.copy_, source)})
    floor_us = times.pop("floor") / LAPS
    print(f"floor at M = {PROMPT}: {floor_us:.1f} us, at {size_bytes / floor_us / 1e6:.2f} TB/s")
    for name, us in times.items():
        print(f"{name}: {us / LAPS:.1f} us, {us / LAPS / floor_us:.3f} times the floor")


def in_a_block():
    gemm, weights = tuned_gemm(harness.model_shapes(ms=MS)), random_weights(LAYERS, False)
    blocks = {name: partial(own_block, gemm, rotate) for name, rotate in ROTATIONS.items()}
    for m in MS:
        x = floats(m, LAYERS[0][0])
        times = race_graphs(
            {name: partial(chained, block, weights, x) for name, block in blocks.items()}, 45
        )
        each = ", ".join(f"{name} {us / BLOCKS:.1f} us" for name, us in times.items())
        print(f"M = {m}: {each}, {times['rotated'] / times['unrotated']:.3f} times", flush=True)


if __name__ == "__main__":
    print(harness.machine())
    with torch.no_grad():
        against_the_floor()
        in_a_block()
