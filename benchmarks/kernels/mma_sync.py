"""The kernels that GPUs other than Hopper get, against CUTLASS's sm_80 tilings. Needs nvcc.

LTTUNE_ARCH=sm_80 python -m benchmarks.kernels.mma_sync

On an H100, both sides then use only an A100's instructions and shared memory. Each runs the
fastest of its tiles for each shape. The tuner is not used, as it would pick cuBLASLt's Hopper
kernels, which LTTUNE_ARCH cannot hold back.
"""

import itertools
from functools import partial

import cupy

import lttune
from benchmarks import harness
from benchmarks.peers import native
from lttune.core.call import Call
from lttune.core.problem import Problem
from lttune.cuda import compiling, driver
from lttune.kernels import fused
from lttune.ops.dense.dense_gemm import fused_starts
from tests.gpu.cases import forcing

SCALE = 2.0**-20


def cutlass(o, tiling, w):
    addresses, sizes = (array.data.ptr for array in (o.x, w, o.y)), (o.m, o.k, o.n)
    return native.cutlass_sm80()(tiling, *addresses, SCALE, *sizes, harness.stream().ptr)


def own_plans(shape):
    gpu, call = driver.current_gpu(), Call.dense(Problem(*shape, out_dtype="bfloat16"))
    plans = fused_starts(gpu, call)
    compiling.compile_all(gpu, [fused.builds(call, plan)[0] for plan in plans])
    return plans


def race_shape(shape):
    o = harness.Operands(*shape)
    o.w_scale.fill(SCALE)
    o.x_scale.fill(1)
    cupy.cuda.Device().synchronize()
    tilings = itertools.takewhile(lambda i: cutlass(o, i, o.weights[0]) >= 0, itertools.count())
    peers = {tiling: partial(cutlass, o, tiling) for tiling in tilings}
    ours = partial(lttune.gemm_dequant, o.x, w_scale=o.w_scale, x_scale=o.x_scale, out=o.y)
    tiles = {plan: partial(ours, cache=forcing(plan, *shape)) for plan in own_plans(shape)}
    o.check_agreement(tiles | peers)
    sides = {"lttune": harness.fastest(tiles, o.weights), "untuned": ours}
    return harness.race(sides | {"cutlass": harness.fastest(peers, o.weights)}, o.weights)


def main():
    print(harness.machine())
    if driver.current_gpu().arch == 90:
        raise SystemExit("Set LTTUNE_ARCH=sm_80, or the Hopper kernel would run")
    shapes, results = harness.model_shapes(), {}
    for shape in shapes:
        results[shape] = race_shape(shape)
        harness.print_row(shape, results[shape], with_header=len(results) == 1)
    for ours in "lttune", "untuned":
        harness.print_speedup(results, ours, "cutlass")


if __name__ == "__main__":
    main()
