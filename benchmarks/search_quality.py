"""The default search against --exhaustive and cuBLASLt's heuristic, on the reference set.

python -m benchmarks.search_quality
"""

import time
from functools import partial

import lttune
from benchmarks import harness

# The worst of 40 shapes is judged to 2%, so each needs less noise than a geomean does.
ROUNDS = 61


def main():
    print(harness.machine())
    shapes, caches = harness.model_shapes(), {}
    searches = {
        "adaptive": partial(lttune.tune, op="gemm"),
        "exhaustive": partial(harness.exhaustive_cache, force=True),
    }
    for name, search in searches.items():
        started = time.perf_counter()
        caches[name] = search(shapes)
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


if __name__ == "__main__":
    main()
