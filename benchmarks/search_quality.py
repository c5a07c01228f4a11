"""The default search against --exhaustive and cuBLASLt's heuristic, on the reference set.

python -m benchmarks.search_quality [CACHE]

CACHE is a whole sweep of Llama-3.1-8B. Its picks are then judged instead, for both operations, at
M between the reference set's, where the search spends least.
"""

import sys
import time
from functools import partial

import lttune
from benchmarks import harness

# The worst of 40 shapes is judged to 2%, so each needs less noise than a geomean does.
ROUNDS = 61
BETWEEN_MS = 12, 96, 320, 896


def main():
    print(harness.machine())
    shapes, caches = harness.model_shapes(), {}
    for name in "adaptive", "exhaustive":
        started = time.perf_counter()
        caches[name] = lttune.tune(shapes, op="gemm", exhaustive=name == "exhaustive")
        print(f"{name} search: {time.perf_counter() - started:.1f} s", flush=True)

    results = {}
    for shape in shapes:
        operands = harness.Operands(*shape)
        sides = {
            name: partial(lttune.gemm, operands.x, out=operands.sums, cache=cache)
            for name, cache in caches.items()
        }
        sides["heuristic"] = operands.algo_side()
        times = harness.race(sides, operands.weights, ROUNDS)
        results[shape] = times | {"cached_time": 1e3 * caches["adaptive"].lookup(*shape).time_ms}
        harness.print_row(shape, results[shape], with_header=len(results) == 1)
    for peer in ("exhaustive", "heuristic", "cached_time"):
        harness.print_speedup(results, "adaptive", peer)


def judge(cache):
    print(harness.machine())
    shapes, results = harness.model_shapes(ms=BETWEEN_MS), {}
    caches = {"adaptive": cache, "exhaustive": lttune.tune(shapes, exhaustive=True)}
    for shape in shapes:
        o = harness.Operands(*shape)
        calls = {
            "gemm": partial(lttune.gemm, o.x, out=o.sums),
            "gemm_dequant": partial(
                lttune.gemm_dequant, o.x, w_scale=o.w_scale, x_scale=o.x_scale, out=o.y
            ),
        }
        sides = {
            f"{name} {op}": partial(call, cache=rows)
            for op, call in calls.items()
            for name, rows in caches.items()
        }
        results[shape] = harness.race(sides, o.weights, ROUNDS)
        harness.print_row(shape, results[shape], with_header=len(results) == 1)
    for op in calls:
        harness.print_speedup(results, f"adaptive {op}", f"exhaustive {op}")


if __name__ == "__main__":
    judge(lttune.load(sys.argv[1])) if sys.argv[1:] else main()
