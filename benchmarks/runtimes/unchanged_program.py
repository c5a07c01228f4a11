"""The plain PyTorch program that benchmarks/runtimes/run.py times. It imports nothing of lttune.

It answers each line of stdin, a method of Program and its arguments in JSON, with one line.
"""

import json
import math
import sys
import time
from functools import cache

import torch

DTYPES = {
    "int_mm": torch.int8,
    "scaled_mm": torch.float8_e4m3fn,
    "linear_bias": torch.bfloat16,  # Through cublasLtMatmul, like the two above.
    "linear": torch.bfloat16,  # Through cublasGemmEx.
}
# A graph lasts about this long at these rates, which are only for choosing its length.
GRAPH_US, BYTES_PER_US, OPERATIONS_PER_US = 600, 3e6, 1.4e9
HOST_CALLS = 200  # Few enough that the GPU's queue never fills.


def random_matrix(rows, columns, dtype):
    if dtype == torch.int8:
        return torch.randint(-128, 128, (rows, columns), dtype=dtype, device="cuda")
    return torch.randn(rows, columns, device="cuda").to(dtype)


@cache
def cold_weights(dtype, k, n):
    l2_bytes = torch.cuda.get_device_properties(0).L2_cache_size
    copies = math.ceil(3 * l2_bytes / (n * k * dtype.itemsize))
    return [random_matrix(n, k, dtype) for _ in range(copies)]


class Program:
    def load(self, form, m, k, n):
        """Make one call. Both copies of the program draw the same numbers."""
        self.form, self.weights = form, cold_weights(DTYPES[form], k, n)
        self.x, self.bias = (
            random_matrix(m, k, DTYPES[form]),
            random_matrix(1, n, torch.bfloat16)[0],
        )
        self.scales = torch.rand(m, 1, device="cuda"), torch.rand(1, n, device="cuda")
        self.call(self.weights[0])

    def call(self, w):
        if self.form == "int_mm":
            return torch._int_mm(self.x, w.t())
        if self.form == "scaled_mm":
            return torch._scaled_mm(self.x, w.t(), *self.scales, out_dtype=torch.bfloat16)
        return torch.nn.functional.linear(
            self.x, w, self.bias if self.form == "linear_bias" else None
        )

    def record(self):
        """Capture a graph. Returns the relative error of its result, against float64."""
        w = self.weights[-1]
        least_us = w.nbytes * max(1 / BYTES_PER_US, 2 * len(self.x) / OPERATIONS_PER_US)
        weights = self.weights * math.ceil(GRAPH_US / least_us / len(self.weights))
        self.graph, self.calls = torch.cuda.CUDAGraph(), len(weights)
        self.graph.capture_begin()
        for each in weights[:-1]:
            self.call(each)
        self.y = self.call(w)
        self.graph.capture_end()
        self.graph.replay()
        expected = self.x.double() @ w.double().t()
        if self.form == "scaled_mm":
            expected *= self.scales[0].double() * self.scales[1].double()
        if self.form == "linear_bias":
            expected += self.bias
        return ((self.y.double() - expected).norm() / expected.norm()).item()

    def gpu_us(self):
        start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        self.graph.replay()  # The GPU turns to this process, and the host gets ahead.
        start.record()
        self.graph.replay()
        stop.record()
        stop.synchronize()
        return 1e3 * start.elapsed_time(stop) / self.calls

    def host_us(self):
        w, started = self.weights[0], time.perf_counter()
        for _ in range(HOST_CALLS):
            self.call(w)
        return 1e6 * (time.perf_counter() - started) / HOST_CALLS


if __name__ == "__main__":
    torch.manual_seed(0)
    program = Program()
    with torch.cuda.stream(torch.cuda.Stream()):
        for line in sys.stdin:
            method, *arguments = json.loads(line)
            answer = getattr(program, method)(*arguments)
            torch.cuda.synchronize()
            print(json.dumps(answer), flush=True)
