"""Timing for the benchmarks. It shares no code with the tuner's timer, so each checks the other.

A side is a function that enqueues one call on a given copy of the weights. Each side is captured
in a CUDA graph that walks through copies adding up to three times the L2, and the graphs take
turns in a shuffled order. A side's time is its median between two CUDA events.
"""

import math
import random
import statistics
from contextlib import contextmanager
from functools import cache

import cupy
import ml_dtypes
import numpy

from lttune.core.call import Call, addresses
from lttune.core.problem import Problem
from lttune.cuda import driver
from lttune.cuda.lt import cublaslt
from lttune.cuda.lt.matmul import Matmul
from lttune.ops.limits import REACHED
from lttune.workloads.models import model_layers

REFERENCE_MS = (1, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096)
WORKSPACE_BYTES = 32 * 2**20
_GRAPH_US, _ROUNDS = 400, 15

_hash = cupy.ElementwiseKernel(
    "uint64 seed",
    "int8 value",
    """unsigned long long z = (i + (seed << 40) + 1) * 0x9e3779b97f4a7c15ull;
    z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9ull;
    value = (z ^ z >> 27) * 0x94d049bb133111ebull >> 40;""",
    "random_int8",
)


def model_shapes(model="llama-3.1-8b", ms=REFERENCE_MS):
    """By default, the reference set. M ascends, as large GEMMs leave the clock low for a while."""
    return [(m, k, n) for m in ms for k, n in model_layers(model)]


def floor_us(size_bytes, operations):
    """A yardstick for 8-bit operations: this GPU's, or else an H100's."""
    rates = REACHED.get(driver.current_gpu().name, REACHED["NVIDIA H100 80GB HBM3"])
    return max(size_bytes / rates.bandwidth_gb_s / 1e3, operations / rates.int8_tops / 1e6)


def gemm_floor_us(m, k, n):
    return floor_us(m * k + k * n + 2 * m * n, 2 * m * k * n)


def shipped_cache():
    """The name of this GPU's, which must be an H100 or an H200."""
    return f"{driver.current_gpu().name.split()[1].lower()}-llama-3.1-8b"


def machine():
    return f"{driver.current_gpu().name}, cuBLASLt {cublaslt.version()}"


@cache
def stream():
    return cupy.cuda.Stream(non_blocking=True)


@contextmanager
def torch_on_stream():
    """Puts PyTorch's work, and CuPy's, on the stream that races capture."""
    import torch

    with torch.cuda.stream(torch.cuda.ExternalStream(stream().ptr)), stream():
        yield


def random_int8(*shape):
    return _hash(random.getrandbits(20), cupy.empty(shape, cupy.int8))


def random_floats(*shape):
    return random_int8(*shape).astype("float16")


class Operands:
    def __init__(self, m, k, n):
        self.m, self.k, self.n = m, k, n
        copies = math.ceil(3 * driver.current_gpu().l2_bytes / (n * k))
        self.x, self.weights = random_int8(m, k), list(random_int8(copies, n, k))
        scales = numpy.random.default_rng(0).uniform(1e-3, 2e-3, m + n).astype("float32")
        self.x_scale, self.w_scale = cupy.array(scales[:m]), cupy.array(scales[m:])
        self.sums = cupy.empty((m, n), cupy.int32)
        self.y = cupy.empty((m, n), ml_dtypes.bfloat16)
        self.workspace = cupy.empty(WORKSPACE_BYTES, cupy.uint8)
        self.matmul = Matmul(driver.current_gpu(), Call.dense(Problem(m, k, n)))

    def check_agreement(self, sides):
        """CUTLASS applies the scales in the other order, so it may be one bfloat16 step away."""
        expected, bits = None, self.y.view(cupy.int16)
        for name, side in sides.items():
            bits.fill(-1)
            cupy.cuda.Device().synchronize()
            with stream():
                side(self.weights[0])
            cupy.cuda.Device().synchronize()
            expected = bits.copy() if expected is None else expected
            if int(abs(bits - expected).max()) > 1:
                raise SystemExit(f"{name} disagrees with lttune on {(self.m, self.k, self.n)}")

    def algo_side(self, algo):
        """A raw cuBLASLt algorithm."""
        workspace = self.workspace
        launch = self.matmul.launcher(algo, workspace.size)
        x, y = self.x.data.ptr, self.sums.data.ptr
        return lambda w: launch(
            cupy.cuda.get_current_stream().ptr,
            addresses(x=x, w=w.data.ptr, out=y),
            workspace.data.ptr,
        )


def _capture(side, weights, laps):
    stream().begin_capture()
    for w in weights * laps:
        side(w)
    return stream().end_capture()


def _time_us(graph):
    start, stop = cupy.cuda.Event(), cupy.cuda.Event()
    graph.launch()  # The host gets ahead during this run, so the next starts without a gap.
    start.record()
    graph.launch()
    stop.record()
    stop.synchronize()
    return 1e3 * cupy.cuda.get_elapsed_time(start, stop)


def race_rounds(sides, weights, rounds):
    """Microseconds a call in each round, by the name of each side."""
    cupy.cuda.Device().synchronize()
    with stream():
        for side in sides.values():
            side(weights[0])
        lap_us = _time_us(_capture(next(iter(sides.values())), weights, 1))
        laps = math.ceil(_GRAPH_US / lap_us)
        graphs = {name: _capture(side, weights, laps) for name, side in sides.items()}
        times = {name: [] for name in sides}
        for _ in range(rounds):
            for name in random.sample(list(sides), len(sides)):
                times[name].append(_time_us(graphs[name]) / (laps * len(weights)))
    return times


def race(sides, weights, rounds=_ROUNDS):
    times = race_rounds(sides, weights, rounds)
    return {name: statistics.median(samples) for name, samples in times.items()}


def check_close(results, most_error):
    """Each of these tensors against the first, by the norm of their difference."""
    expected = next(iter(results.values())).float()
    for name, found in results.items():
        if not (error := float((found - expected).norm() / expected.norm())) <= most_error:
            raise SystemExit(f"{name} is off by {error:.3g} on a result of {list(found.shape)}")


def fastest(sides, weights, rounds=3):
    """The one of a peer's configurations that wins a short race of its own."""
    times = race(sides, weights, rounds)
    return sides[min(times, key=times.get)]


def print_row(shape, times, with_header=False):
    if with_header:
        print(",".join(["M", "K", "N", *times]))
    print(",".join([*map(str, shape), *(f"{us:.2f}" for us in times.values())]), flush=True)


def print_speedup(results, ours, peer):
    """`results` maps each shape to the times of one race."""
    ratios = {shape: times[peer] / times[ours] for shape, times in results.items()}
    worst = min(ratios, key=ratios.get)
    print(
        f"{ours} against {peer}: {statistics.geometric_mean(ratios.values()):.3f}x (geomean of "
        f"{len(ratios)}), from {ratios[worst]:.3f}x at {worst} to {max(ratios.values()):.3f}x"
    )
