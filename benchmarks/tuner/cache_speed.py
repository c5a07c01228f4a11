"""How fast a cache is imported, loaded and asked, each beside a simple peer. Needs no GPU.

python -m benchmarks.tuner.cache_speed

Each figure is the best of several rounds, in which lttune and its peer take turns.
"""

import csv
import itertools
import platform
import random
import subprocess
import sys
import tempfile
import timeit
from datetime import UTC, datetime, timedelta
from pathlib import Path

import lttune
from lttune.cache import buckets
from lttune.cache.columns import timestamp
from lttune.cache.entry import Entry, Origin, Role, Settings, Source
from lttune.cache.writing import CacheFile
from lttune.core.plan import KernelPlan, LtPlan
from lttune.core.problem import Problem
from lttune.workloads.grids import grid, paddle_ms

ROWS = 100_000
ROUNDS = 5
LOOKUPS = 200_000
UNITS_PER_SECOND = {"s": 1, "ms": 1e3, "us": 1e6}


def entries():
    """What sweeps write: three rows a shape, a few thousand plans, no time or timestamp twice."""
    rng = random.Random(0)
    origin = Origin(Source.MEASURED, "NVIDIA H100 80GB HBM3", "13.1.0", Settings())
    moment = datetime(2026, 1, 1, tzinfo=UTC)
    shapes = grid(paddle_ms(), itertools.product(range(512, 16384, 512), repeat=2))
    for shape, reach in buckets.reaches(shapes).items():
        sizes, pick = (shape.m, shape.k, shape.n), rng.choice
        clustered = LtPlan(39, pick([0, 1]), 0, rng.randrange(15, 35), pick([-1, 1]), 0, 36, 18)
        plain = LtPlan(21, 0, 0, rng.randrange(15, 25), rng.randrange(1, 9), 0, pick([18, 23, 24]))
        tiles = {f"tile_{axis}": pick([32, 64, 128, 256]) for axis in "mnk"}
        kernel = KernelPlan.of(
            "hopper", band=16, cluster_m=pick([1, 2]), split_k=rng.randrange(1, 9), **tiles
        )
        own_layer = buckets.Reach(reach.low_m, reach.high_m, frozenset([sizes[1:]]))
        for problem, plan, role, checked_for in (
            (Problem(*sizes), clustered, Role.BEST, ""),
            (Problem(*sizes), plain, Role.PADDLE, str(own_layer)),
            (Problem(*sizes, "gemm_dequant", "int8", "bfloat16"), kernel, Role.BEST, ""),
        ):
            moment += timedelta(seconds=rng.random())
            time_ms = round(rng.uniform(0.005, 0.006) + problem.operations / 1.5e12, 7)
            default_ms, noise = round(time_ms * rng.uniform(1, 1.3), 7), round(rng.random() / 50, 4)
            found = timestamp(moment), default_ms, noise, checked_for
            yield Entry(problem, plan, time_ms, 0, role, origin, *found)


def per_call(statement, calls, **names):
    """The collector stays on, as in a user's program."""
    timer = timeit.Timer(statement, "import gc; gc.enable()", globals=names)
    return lambda: timer.timeit(calls) / calls


def in_fresh_process(statement):
    code = f"from time import perf_counter as now; t = now(); {statement}; print(now() - t)"
    return lambda: float(subprocess.check_output([sys.executable, "-c", code]))


def read_dicts(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def compare(name, ours, peer_name, peer, unit, target=None):
    rounds = [(ours(), peer()) for _ in range(ROUNDS)]
    our_time, peer_time = (UNITS_PER_SECOND[unit] * min(side) for side in zip(*rounds, strict=True))
    line = f"{name:24} {our_time:6.2f} {unit:2}   {peer_name:14} {peer_time:6.2f} {unit:2}"
    if target:
        line += f"   target {target} {unit}: {'met' if our_time <= target else 'MISSED'}"
    print(line)


def main():
    print(f"Python {platform.python_version()} on {platform.machine()}")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "cache.csv")
        file = CacheFile(path)
        file.tidy()
        file.append(itertools.islice(entries(), ROWS))

        load = per_call("load(path).lookup(100, 4096, 4096)", 1, load=lttune.load, path=path)
        dicts = per_call("read(path)", 1, read=read_dicts, path=path)
        compare(f"load {ROWS:,} rows", load, "csv.DictReader", dicts, "s", target=1)
        cache = lttune.load(path)
    assert len(cache) == ROWS
    assert cache.lookup(100, 4096, 4096).m == 128

    by_shape = {(entry.m, entry.k, entry.n): entry for entry in cache}
    lookup = per_call("cache.lookup(m, 4096, 4096)", LOOKUPS, cache=cache, m=128)
    index = per_call("by_shape[m, 4096, 4096]", LOOKUPS, by_shape=by_shape, m=128)
    compare("repeated lookup", lookup, "dict lookup", index, "us", target=1)

    peer = in_fresh_process("import csv")
    compare("import lttune", in_fresh_process("import lttune"), "import csv", peer, "ms", target=50)
    # The package imports its parts on first use; this is what a reader of caches pays in all.
    whole = "from lttune import load"
    compare(whole, in_fresh_process(whole), "import csv", peer, "ms")


if __name__ == "__main__":
    main()
