"""A sweep's picks against those of --exhaustive and against the defaults, timed afresh.

python -m benchmarks.tuner.search_quality [CACHE [EXHAUSTIVE]]

CACHE comes from `lttune tune --model llama-3.1-8b` on this GPU, and is by default the shipped one.
The picks of --exhaustive take three minutes to find, and are kept in the file EXHAUSTIVE if named.
"""

import sys
import time
from functools import partial

import lttune
from benchmarks import harness, remote
from lttune.core.scheme import WIDE_ROTATION

# The worst shape is judged to 2%, so each needs less noise than a geomean does.
ROUNDS = 41
# Half of them lie between two doublings, where a sweep spends least.
MS = 1, 12, 32, 96, 256, 320, 896, 2048, 5120, 16384
OPS = "gemm", "gemm_dequant"


def layer(x, w_scale, cache, w):
    values, scales = lttune.quantize(x, rotate=WIDE_ROTATION, constant_weights=True)
    lttune.gemm_dequant(values, w, w_scale, x_scale=scales, constant_weights=True, cache=cache)


def call_of(o, op):
    """It takes a cache and the weights."""
    if op == "gemm":
        return lambda cache, w: lttune.gemm(o.x, w, out=o.sums, cache=cache)
    return partial(layer, harness.random_floats(o.m, o.k), o.w_scale)


def shares(o, op, caches):
    """Each cache's time over that of none. Caches that run the same plan share one side.

    The clock can drop in the middle of a race, so a share is a median of ratios within rounds.
    """
    explain = partial(lttune.explain, o.m, o.k, o.n, op=op, constant_weights=op != "gemm")
    plans = {name: explain(cache=cache).plan for name, cache in caches.items()}
    call = call_of(o, op)
    sides = {plans[name]: partial(call, cache) for name, cache in caches.items()}
    default = plans["default"]
    times = harness.race_rounds(sides, o.weights, ROUNDS) if len(sides) > 1 else {default: [1]}
    return {name: remote.speedup(times, plan, default) for name, plan in plans.items()}


def main(swept=None, kept=None):
    print(harness.machine())
    swept = lttune.load(swept or harness.shipped_cache())
    shapes, started = harness.model_shapes(ms=MS), time.perf_counter()
    exhaustive = lttune.tune(shapes, path=kept, exhaustive=True, constant_weights=True)
    print(f"--exhaustive took {time.perf_counter() - started:.0f} s", flush=True)
    caches = {"sweep": swept, "exhaustive": exhaustive, "default": None}
    results = {}
    for shape in shapes:
        o = harness.Operands(*shape)
        for op in OPS:
            found = results[op, *shape] = shares(o, op, caches)
            print(op, *shape, *(f"{side} {share:.3f}" for side, share in found.items()), flush=True)
    for ops in ("gemm",), ("gemm_dequant",), OPS:
        print(f"{' and '.join(ops)}:")
        own = {key: times for key, times in results.items() if key[0] in ops}
        for peer in "exhaustive", "default":
            harness.print_speedup(own, "sweep", peer)


if __name__ == "__main__":
    main(*sys.argv[1:])
