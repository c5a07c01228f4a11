"""This GPU's shipped cache against none, at M between the tuned ones.

python -m benchmarks.tuner.untuned_m
"""

import lttune
from benchmarks import harness
from benchmarks.tuner.search_quality import OPS, shares

MS = 6, 24, 40, 80, 150, 200, 270, 350, 420, 600, 800, 950, 1100, 1700, 2100, 2800, 3700, 5500


def main():
    print(harness.machine())
    caches = {"cache": lttune.load(harness.shipped_cache()), "default": None}
    for op in OPS:
        print(f"{op}:")
        results = {}
        for shape in harness.model_shapes(ms=MS):
            results[shape] = shares(harness.Operands(*shape), op, caches)
            harness.print_row(shape, results[shape], with_header=len(results) == 1)
        harness.print_speedup(results, "cache", "default")


if __name__ == "__main__":
    main()
