"""A sweep's picks against those of --exhaustive and against the defaults, timed afresh.

python -m benchmarks.tuner.search_quality [CACHE]

CACHE is a whole sweep of Llama-3.1-8B on this GPU, by default the shipped one.
"""

import sys
import time
from functools import partial

import lttune
from benchmarks import harness

# The worst shape is judged to 2%, so each needs less noise than a geomean does.
ROUNDS = 61
# Half of them lie between two doublings, where a sweep spends least.
MS = 1, 12, 32, 96, 256, 320, 896, 1024, 2048, 3072


def calls_of(o):
    scales = {"w_scale": o.w_scale, "x_scale": o.x_scale}
    return {
        "gemm": partial(lttune.gemm, o.x, out=o.sums),
        "gemm_dequant": partial(lttune.gemm_dequant, o.x, out=o.y, **scales),
    }


def main(name="h100-llama-3.1-8b"):
    print(harness.machine())
    swept, shapes, started = lttune.load(name), harness.model_shapes(ms=MS), time.perf_counter()
    caches = {"sweep": swept, "exhaustive": lttune.tune(shapes, exhaustive=True), "default": None}
    print(f"--exhaustive took {time.perf_counter() - started:.0f} s", flush=True)
    results = {}
    for shape in shapes:
        o = harness.Operands(*shape)
        for op, call in calls_of(o).items():
            sides = {name: partial(call, cache=cache) for name, cache in caches.items()}
            times = harness.race(sides, o.weights, ROUNDS)
            times["cached_time"] = 1e3 * swept.lookup(*shape, op=op).time_ms
            results[op, *shape] = times
            print(op, *shape, *(f"{side} {us:.2f}" for side, us in times.items()), flush=True)
    for ops in ("gemm",), ("gemm_dequant",), ("gemm", "gemm_dequant"):
        print(f"{' and '.join(ops)}:")
        own = {key: times for key, times in results.items() if key[0] in ops}
        for peer in "exhaustive", "default", "cached_time":
            harness.print_speedup(own, "sweep", peer)


if __name__ == "__main__":
    main(*sys.argv[1:])
