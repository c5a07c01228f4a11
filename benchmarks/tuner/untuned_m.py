"""gemm_dequant with the shipped H100 cache, at large M far from the tuned ones.

python -m benchmarks.tuner.untuned_m

`row_always` runs the row that lookup finds even where the runtime would pass it over.
"""

from functools import partial

import lttune
from benchmarks import harness
from lttune.cache.lookup import Cache

CACHE = "h100-llama-3.1-8b"
MS = (520, 800, 1100, 1300, 1700, 2100, 2500, 3200)


def main():
    print(harness.machine())
    cache = lttune.load(CACHE)
    # A row is only passed over if it says what it gained.
    unconditional = Cache(entry._replace(default_time_ms=None) for entry in cache)
    results = {}
    for shape in harness.model_shapes(ms=MS):
        o = harness.Operands(*shape)
        untuned = partial(lttune.gemm_dequant, o.x, w_scale=o.w_scale, x_scale=o.x_scale, out=o.y)
        sides = {
            "lttune": partial(untuned, cache=cache),
            "row_always": partial(untuned, cache=unconditional),
            "untuned": untuned,
        }
        results[shape] = harness.race(sides, o.weights)
        harness.print_row(shape, results[shape], with_header=len(results) == 1)
    for peer in ("row_always", "untuned"):
        harness.print_speedup(results, "lttune", peer)


if __name__ == "__main__":
    main()
