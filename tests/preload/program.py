"""A program that loads cuBLAS privately, like PyTorch, and makes the calls that it is told to.

python -m tests.preload.program CALLER.so < CALLS.json prints what became of each.
"""

import ctypes
import json
import mmap
import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_float, c_int, c_int8, c_int64, c_long, c_size_t, c_void_p, sizeof

from tests.preload.counting import counted

INT8, INT32, BF16, FP16, FP32, FP8 = 3, 10, 14, 2, 0, 28
A, B, D, STREAM = 0x1000, 0x2000, 0x3000, 0x40
PLAIN = {
    **{"m": 16, "k": 512, "n": 1024, "dtype": INT8, "out": INT32, "alpha": 1, "beta": 0},
    **{"a": A, "b": B, "d": D, "workspace": 0, "workspace_bytes": 0, "stream": STREAM},
    **{"handle": 1, "transpose": 1, "padding": 0, "gemm_ex": None, "threads": 1, "times": 1},
    # Attributes as (id, bytes, value), and the dry GPU's state.
    **{"operation": [], "a_layout": [], "b_layout": [], "c_layout": [], "d_layout": [], "gpu": {}},
    **{"in_killed_fork": False, "has_old_layouts": False},
}
STATE = {"context": 1, "capture": 0, "is_full": 0, "math_mode": 0, "pointer_mode": 0}
SEEN = [
    "tile",
    "a",
    "b",
    "d",
    "workspace",
    "workspace_bytes",
    "launch_stream",
    "launches",
    "collisions",
]
_pages = []


def descriptor(library, kind, arguments, attributes):
    made = c_void_p()
    assert not library[f"{kind}Create"](byref(made), *arguments)
    for number, size, value in attributes:
        value = {1: c_int8, 4: c_int, 8: c_int64}[size](value)
        assert not library[f"{kind}SetAttribute"](
            made, number, byref(value), c_size_t(sizeof(value))
        )
    return made


def old_layout(library, arguments):
    """As a program makes it with the headers of cuBLAS 13.1. To read past its end is a crash."""
    size_bytes, page_bytes = 64, mmap.PAGESIZE
    _pages.append(mmap.mmap(-1, 2 * page_bytes))
    end = ctypes.addressof(c_int.from_buffer(_pages[-1])) + page_bytes
    assert not ctypes.CDLL(None).mprotect(c_void_p(end), c_size_t(page_bytes), 0)
    made = c_void_p(end - size_bytes)
    assert not library.cublasLtMatrixLayoutInit_internal(made, c_size_t(size_bytes), *arguments)
    return made


def prepared(library, call):
    """A function that makes the call."""
    m, k, n, dtype, out = (call[name] for name in ("m", "k", "n", "dtype", "out"))
    compute, scale, number = (72, INT32, c_int) if dtype == INT8 else (68, FP32, c_float)
    alpha, beta = byref(number(call["alpha"])), byref(number(call["beta"]))
    handle, a, b, d = (c_void_p(call[name]) for name in ("handle", "a", "b", "d"))
    stride = k + call["padding"]
    if call["gemm_ex"] is not None:
        arguments = handle, call["transpose"], n, m, k, alpha, a, stride, b, dtype, beta, d, out
        return lambda: library.call_gemm_ex(*arguments, compute, call["gemm_ex"])

    def layout(name, dtype, *sizes):
        arguments = dtype, *map(c_int64, sizes)
        if call["has_old_layouts"]:
            return old_layout(library, arguments)
        return descriptor(library, "cublasLtMatrixLayout", arguments, call[name])

    settings = [(3, 4, call["transpose"]), *call["operation"]]
    arguments = (
        *(handle, descriptor(library, "cublasLtMatmulDesc", (compute, scale), settings), alpha),
        *(a, layout("a_layout", dtype, k, n, stride), b, layout("b_layout", dtype, k, m, k), beta),
        *(d, layout("c_layout", out, n, m, n), d, layout("d_layout", out, n, m, n), None),
        *(c_void_p(call["workspace"]), c_size_t(call["workspace_bytes"]), c_void_p(call["stream"])),
    )
    return lambda: library.call_matmul(*arguments)


def outcome(library, call):
    is_dry = hasattr(library, "dry_tile")
    state = STATE | {"stream": call["stream"], "launches": 0} | call["gpu"]
    for name, value in state.items() if is_dry else ():
        c_long.in_dll(library, f"dry_{name}").value = value
    make = prepared(library, call)
    with counted() as counts, ThreadPoolExecutor(call["threads"]) as pool:
        if call["in_killed_fork"] and not os.fork():
            make()
            os.kill(os.getpid(), signal.SIGKILL)
        statuses = set(pool.map(lambda _: make(), range(call["times"])))
        if call["in_killed_fork"]:
            os.wait()
    seen = {name: c_long.in_dll(library, f"dry_{name}").value for name in SEEN if is_dry}
    return {"statuses": list(statuses), "counts": counts, **seen}


if __name__ == "__main__":
    caller = ctypes.CDLL(sys.argv[1])
    json.dump([outcome(caller, PLAIN | call) for call in json.load(sys.stdin)], sys.stdout)
