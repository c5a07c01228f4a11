"""Tuning time and picks, against the method of Paddle's tuner. Needs nvcc.

python -m benchmarks.tuner.against_paddle
"""

import time
from ctypes import byref
from functools import partial

import lttune
from benchmarks import harness
from benchmarks.peers import native
from lttune.core.call import Call
from lttune.core.problem import Problem
from lttune.cuda import driver
from lttune.cuda.lt import cublaslt
from lttune.cuda.lt.matmul import Descriptors

SHAPES = [(m, k, 4096) for m in (1, 32, 256, 2048) for k in (4096, 14336)]
# Both sides tune this first, untimed: start-up is loading the libraries and their kernels.
WARM_UP = (48, 512, 512)


def paddle_pick(search, m, k, n):
    descriptors, best = Descriptors(Call.dense(Problem(m, k, n))), cublaslt.Algo()
    handle = cublaslt.handle(driver.current_gpu())
    started = time.perf_counter()
    if (count := search(handle, *descriptors.all[:4], m, k, n, byref(best))) <= 0:
        raise SystemExit(f"Paddle's method failed on {(m, k, n)}")
    seconds = time.perf_counter() - started
    print(f"Paddle's method on {(m, k, n)}: {count} configurations in {seconds:.1f} s", flush=True)
    return best


def main():
    print(harness.machine())
    search = native.paddle_search()
    paddle_pick(search, *WARM_UP)
    lttune.tune([WARM_UP], op="gemm")

    started = time.perf_counter()
    cache = lttune.tune(SHAPES, op="gemm")
    ours_s = time.perf_counter() - started
    picks = {shape: paddle_pick(search, *shape) for shape in SHAPES}
    paddle_s = time.perf_counter() - started - ours_s

    results = {}
    for shape, pick in picks.items():
        operands = harness.Operands(*shape)
        sides = {
            "lttune": partial(lttune.gemm, operands.x, out=operands.sums, cache=cache),
            "paddle": operands.algo_side(pick),
        }
        results[shape] = harness.race(sides, operands.weights)
        harness.print_row(shape, results[shape], with_header=len(results) == 1)
    harness.print_speedup(results, "lttune", "paddle")
    print(
        f"tuning: lttune {ours_s:.2f} s, Paddle's method {paddle_s:.1f} s, {paddle_s / ours_s:.0f}x"
    )


if __name__ == "__main__":
    main()
