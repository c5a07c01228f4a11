"""A PyTorch program that knows nothing of lttune, but notes what became of its calls.

For each section it prints a line of JSON: its name, the counts, and the error, if any.
"""

import json
import traceback
from concurrent.futures import ThreadPoolExecutor

import torch

from tests.preload.counting import counted

M, K, N = 64, 1024, 2048
# The test gives this layer a row that splits K, and so needs workspace.
LONG_K, SHORT_N = 8192, 256


def integers(m=M, k=K, n=N):
    x, w = (torch.randint(-128, 128, (rows, k), dtype=torch.int8, device="cuda") for rows in (m, n))
    return x, w.t(), (x.double() @ w.double().t()).int()


def floats(dtype):
    x, w = (torch.randn(rows, K, device="cuda").to(dtype) for rows in (M, N))
    return x, w, x.double() @ w.double().t()


def assert_near(y, expected):
    error = ((y.double() - expected).norm() / expected.norm()).item()
    assert error < 0.01, f"the relative error is {error}"


def first_call_in_a_capture():
    """Both graphs are captured on one stream, and then run side by side."""
    layers = [integers(M, LONG_K, SHORT_N) for _ in range(2)]
    graphs, results = [torch.cuda.CUDAGraph() for _ in layers], []
    for graph, (x, w, _) in zip(graphs, layers, strict=True):
        with torch.cuda.graph(graph):
            results.append([torch._int_mm(x, w) for _ in range(20)])
    streams = [torch.cuda.Stream() for _ in graphs]
    torch.cuda.synchronize()
    for _ in range(20):
        for graph, stream in zip(graphs, streams, strict=True):
            with torch.cuda.stream(stream):
                graph.replay()
    torch.cuda.synchronize()
    for ys, (_, _, expected) in zip(results, layers, strict=True):
        assert all(torch.equal(y, expected) for y in ys)


def threads_and_streams():
    def work(stream):
        torch.cuda.synchronize()  # This gives the thread its context.
        with torch.cuda.stream(stream):
            x, w, expected = integers(M, LONG_K, SHORT_N)
            ys = [torch._int_mm(x, w) for _ in range(25)]
            return all(torch.equal(y, expected) for y in ys)

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, [torch.cuda.Stream(), torch.cuda.Stream()] * 2))


def int_mm():
    x, w, expected = integers()
    assert torch.equal(torch._int_mm(x, w), expected)


def untuned():
    x, w, expected = integers(k=512)
    assert torch.equal(torch._int_mm(x, w), expected)


def linear():
    x, w, expected = floats(torch.bfloat16)
    assert_near(torch.nn.functional.linear(x, w), expected)


def linear_with_bias():
    x, w, expected = floats(torch.bfloat16)
    bias = 30 * torch.randn(N, device="cuda").bfloat16()
    assert_near(torch.nn.functional.linear(x, w, bias), expected + bias)


def accumulating():
    x, w, expected = floats(torch.bfloat16)
    y = 30 * torch.randn(M, N, device="cuda").bfloat16()
    assert_near(y.clone().addmm_(x, w.t()), expected + y)


def scaled_mm(fast=False):
    x, w, expected = floats(torch.float8_e4m3fn)
    x_scale, w_scale = (torch.rand(shape, device="cuda") for shape in ((M, 1), (1, N)))
    y = torch._scaled_mm(x, w.t(), x_scale, w_scale, out_dtype=torch.bfloat16, use_fast_accum=fast)
    assert_near(y, expected * x_scale * w_scale)


def fast_accumulation():
    scaled_mm(fast=True)


def cupy_dot():
    import cupy

    x, w, expected = floats(torch.float16)
    y = cupy.from_dlpack(x).dot(cupy.from_dlpack(w).T)
    assert_near(torch.from_dlpack(y), expected)


SECTIONS = (
    *(first_call_in_a_capture, threads_and_streams, int_mm, untuned, linear, linear_with_bias),
    *(accumulating, scaled_mm, fast_accumulation, cupy_dot),
)

if __name__ == "__main__":
    torch.manual_seed(0)
    for section in SECTIONS:
        error = ""
        with counted() as counts:
            try:
                section()
            except Exception:
                error = traceback.format_exc()
        print(json.dumps([section.__name__, counts, error]), flush=True)
