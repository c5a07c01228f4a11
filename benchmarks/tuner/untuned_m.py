"""A layer with this GPU's shipped cache, at large M far from the tuned ones.

python -m benchmarks.tuner.untuned_m

`row_always` runs the row that lookup finds even where the runtime would pass it over.
"""

from functools import partial

import lttune
from benchmarks import harness
from benchmarks.tuner.defaults import layer
from lttune.cache.lookup import Cache

MS = (520, 800, 1100, 1300, 1700, 2100, 2500, 3200)


def main():
    print(harness.machine())
    cache = lttune.load(harness.shipped_cache())
    # A row is only passed over if it says what it gained.
    unconditional = Cache(entry._replace(default_time_ms=None) for entry in cache)
    results = {}
    for shape in harness.model_shapes(ms=MS):
        o = harness.Operands(*shape)
        untuned = partial(layer, harness.random_floats(o.m, o.k), o.w_scale)
        sides = {
            "lttune": partial(untuned, cache),
            "row_always": partial(untuned, unconditional),
            "untuned": partial(untuned, None),
        }
        results[shape] = harness.race(sides, o.weights)
        harness.print_row(shape, results[shape], with_header=len(results) == 1)
    for peer in ("row_always", "untuned"):
        harness.print_speedup(results, "lttune", peer)


if __name__ == "__main__":
    main()
