"""Tuned float GEMMs against cuBLASLt's heuristic and the best of its eight picks. Needs PyTorch.

python -m benchmarks.kernels.floats [FORM]... [--trials FILE]

The best of the eight is chosen in a race of its own, and then races the other two afresh.
The clock can drop in the middle of a race, and each side's median then falls on either side of the
drop by chance. So speed-ups are medians of ratios within rounds; `unpaired` is the other kind.
"""

import argparse
import itertools
import math
import operator
import statistics
from datetime import datetime
from functools import partial

import torch

import lttune
from benchmarks import harness
from lttune.core.call import Call, addresses
from lttune.cuda import driver
from lttune.cuda.lt.matmul import Matmul

FORMS = {
    "bf16": {"dtype": "bf16"},
    "fp16-bias": {"dtype": "fp16", "bias": True},
    "fp8": {"dtype": "fp8"},
    "fp8-rows-bias": {"dtype": "fp8", "scales": "row", "bias": True},
}
ROUNDS, PICKING_ROUNDS = 41, 5


def race_problem(problem, cache):
    m, k, n = problem[:3]
    call, gpu = Call.dense(problem), driver.current_gpu()
    dtype, out_dtype = (getattr(torch, name) for name in (call.dtype, call.out_dtype))

    def normal(*shape, dtype):
        return torch.randn(shape, device="cuda").to(dtype)

    copies = math.ceil(3 * gpu.l2_bytes / (n * k * dtype.itemsize))
    x, weights = normal(m, k, dtype=dtype), [normal(n, k, dtype=dtype) for _ in range(copies)]
    y, terms = x.new_empty((m, n), dtype=out_dtype), dict.fromkeys(("w_scale", "x_scale", "bias"))
    if dtype.itemsize == 1:
        for name, count in ("w_scale", n), ("x_scale", m):
            terms[name] = torch.rand(count if call.variant.row_scales else 1, device="cuda")
    if call.variant.bias:
        terms["bias"] = normal(n, dtype=out_dtype)

    matmul = Matmul(gpu, call)
    workspace = x.new_empty(harness.WORKSPACE_BYTES, dtype=torch.uint8)
    at = {name: each.data_ptr() for name, each in terms.items() if each is not None}
    at |= {"x": x.data_ptr(), "out": y.data_ptr()}

    def algo_side(algo):
        launch = matmul.launcher(algo, len(workspace))
        return lambda w: launch(
            harness.stream().ptr, addresses(w=w.data_ptr(), **at), workspace.data_ptr()
        )

    picks = dict(enumerate(map(algo_side, matmul.heuristic_algos(len(workspace), 8))))
    sides = {
        "lttune": partial(lttune.gemm, x, **terms, out=y, cache=cache),
        "heuristic": picks[0],
        "best_of_eight": harness.fastest(picks, weights, PICKING_ROUNDS),
    }
    rounds = harness.race_rounds(sides, weights, ROUNDS)
    ours = statistics.median(rounds["lttune"])
    paired = {
        name: ours * statistics.median(map(operator.truediv, times, rounds["lttune"]))
        for name, times in rounds.items()
    }
    return paired | {"heuristic_unpaired": statistics.median(rounds["heuristic"])}


def run_form(name, trials):
    # Start-up is loading the library's kernels and ours, so one other shape goes first.
    cache = lttune.tune([(1, 512, 512), *harness.model_shapes()], trials=trials, **FORMS[name])
    entries = sorted((e for e in cache if e.role == "best"), key=lambda entry: entry.tuned_at)
    ends = [datetime.fromisoformat(entry.tuned_at).timestamp() for entry in entries]
    seconds = [end - start for start, end in itertools.pairwise(ends)]

    print(f"\n{name}, in microseconds")
    results = {}
    for entry, spent in zip(entries[1:], seconds, strict=True):
        shape = entry.problem[:3]
        results[shape] = race_problem(entry.problem, cache) | {
            "cached_gain": entry.speedup,
            "tuning_s": spent,
        }
        harness.print_row(shape, results[shape], with_header=len(results) == 1)
    print(f"{name}: {statistics.mean(seconds):.2f} s a shape, {max(seconds):.2f} s at most")
    for peer in ("heuristic", "heuristic_unpaired", "best_of_eight"):
        harness.print_speedup(results, "lttune", peer)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("forms", nargs="*", metavar="FORM", help=f"of {', '.join(FORMS)}; or all")
    parser.add_argument("--trials", help="record the tuner's timings")
    arguments = parser.parse_args()
    print(harness.machine())
    with harness.torch_on_stream():
        for name in arguments.forms or FORMS:
            run_form(name, arguments.trials)


if __name__ == "__main__":
    main()
