"""Tuned gemm_dequant against its peers, bfloat16 out. Needs nvcc, PyTorch and Triton.

python -m benchmarks.kernels.fused [--set reference|qwen|between]... [--csv FILE]

Each shape is one race of all sides, in two settings. The sides named `spaced_*` have an ordinary
kernel, which writes x_scale, before each GEMM; its time counts on every side, and lttune has its
default arguments. The others run back to back, lttune with constant_weights=True. vLLM's own kernel
is a side if vLLM is installed.
"""

import argparse
import csv
from functools import partial
from pathlib import Path

import cupy

import lttune
from benchmarks import harness
from benchmarks.peers import native, torch_peers, vllm_peers

SETS = {
    "reference": harness.model_shapes(),
    "qwen": harness.model_shapes("qwen2-7b"),
    "between": harness.model_shapes(ms=(5, 40, 100, 300, 1500)),
}
# These M are never tuned. They run the rows that a default sweep would have for them.
BETWEEN_TUNED = harness.model_shapes(ms=(8, 48, 128, 320, 2048))

_rewrite = cupy.ElementwiseKernel("", "float32 scale", "scale = abs(scale)", "rewrite_scale")


def cutlass_side(o, dependent_launch):
    function = native.cutlass_gemm_dequant(dependent_launch)

    def side(w):
        addresses = (array.data.ptr for array in (o.x, w, o.y, o.w_scale, o.x_scale))
        if status := function(*addresses, o.m, o.k, o.n, cupy.cuda.get_current_stream().ptr):
            raise SystemExit(f"CUTLASS failed with status {status}")

    return side


def race_shape(shape, caches, all_peers):
    o = harness.Operands(*shape)
    ours = partial(lttune.gemm_dequant, o.x, w_scale=o.w_scale, x_scale=o.x_scale, out=o.y)
    cutlass = {"cutlass": cutlass_side(o, False), "cutlass_dependent": cutlass_side(o, True)}
    if vllm_peers.IS_INSTALLED:
        cutlass["vllm"] = torch_peers.vllm_side(o)

    def spaced(side, w):
        _rewrite(o.x_scale)
        side(w)

    by_default = {"lttune": partial(ours, cache=caches["default"]), "untuned": ours, **cutlass}
    sides = {f"spaced_{name}": partial(spaced, side) for name, side in by_default.items()}
    ours = partial(ours, constant_weights=True)
    sides |= {"lttune": partial(ours, cache=caches["constant"]), "untuned": ours, **cutlass}
    if all_peers:
        sides |= torch_peers.sides(o)
    o.check_agreement(sides)
    if all_peers:
        sides["bare_cublaslt"] = partial(lttune.gemm, o.x, out=o.sums, cache=caches["gemm"])
    return harness.race(sides, o.weights) | {"floor": harness.gemm_floor_us(*shape)}


def run_set(name, all_peers):
    shapes = SETS[name]
    tune = partial(lttune.tune, BETWEEN_TUNED if name == "between" else shapes, op="gemm_dequant")
    caches = {"default": tune(), "constant": tune(constant_weights=True)}
    if all_peers:
        torch_peers.compile_configs()
        caches["gemm"] = lttune.tune(shapes, op="gemm")

    print(f"\n{name}, in microseconds")
    results = {}
    for shape in shapes:
        results[shape] = race_shape(shape, caches, all_peers)
        harness.print_row(shape, results[shape], with_header=len(results) == 1)
    for peer in results[shapes[0]]:
        ours = "spaced_lttune" if peer.startswith("spaced_") else "lttune"
        if peer != ours:
            harness.print_speedup(results, ours, peer)
    return results


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--set", action="append", choices=SETS, help="default: all three")
    parser.add_argument("--cutlass-only", action="store_true", help="leave out the other peers")
    parser.add_argument("--csv", type=Path, help="save the times, for benchmarks.kernels.plot")
    arguments = parser.parse_args()

    print(harness.machine())
    rows = []
    for name in arguments.set or SETS:
        results = run_set(name, all_peers=name == "reference" and not arguments.cutlass_only)
        for shape, times in results.items():
            rows += [(name, *shape, side, round(us, 2)) for side, us in times.items()]
        if arguments.csv:
            with arguments.csv.open("w", newline="") as file:
                header = "set", "M", "K", "N", "side", "us"
                csv.writer(file, lineterminator="\n").writerows([header, *rows])


if __name__ == "__main__":
    main()
