"""Builds the C++ peers into build/ with nvcc. No GPU is needed: python -m benchmarks.peers.native

The CUTLASS peers need `pip install nvidia-cutlass`, for their headers.
"""

import ctypes
import hashlib
import importlib.util
import subprocess
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from pathlib import Path

from cuda import pathfinder

from lttune.cuda.libraries import load_library

HERE = Path(__file__).parent
BUILD = HERE.parents[1] / "build" / "peers"
NVCC = ["nvcc", "-std=c++17", "-O3", "-DNDEBUG", "-shared", "-Xcompiler=-fPIC,-fvisibility=hidden"]


def _built(name, variant, more_flags):
    source = HERE / f"{name}.cu"
    digest = hashlib.sha256(source.read_bytes()).hexdigest()[:12]
    target = BUILD / f"{name}{variant}-{digest}.so"
    if not target.exists():
        BUILD.mkdir(parents=True, exist_ok=True)
        subprocess.run([*NVCC, *more_flags(), source, "-o", target], check=True)
    return target


def _paddle_method():
    return _built(
        "paddle_method", "", lambda: ["-I", pathfinder.find_nvidia_header_directory("cublas")]
    )


def _cutlass_flags(*more):
    spec = importlib.util.find_spec("cutlass_library")
    if spec is None:
        raise SystemExit("The CUTLASS peers need its headers: pip install nvidia-cutlass")
    headers = Path(spec.origin).parent / "source" / "include"
    target = "-gencode=arch=compute_90a,code=sm_90a"
    return [target, "--expt-relaxed-constexpr", "-w", "-I", headers, *more]


def _cutlass(dependent_launch):
    flags = partial(_cutlass_flags, *["-DCUTLASS_ENABLE_GDC_FOR_SM90"] * dependent_launch)
    return _built("cutlass_peer", "_dependent" * dependent_launch, flags)


def _cutlass_sm80():
    return _built("cutlass_sm80_peer", "", _cutlass_flags)


def paddle_search():
    # The baseline's cuBLASLt symbols resolve to the very library that lttune uses.
    ctypes.CDLL(load_library("cublasLt").path, mode=ctypes.RTLD_GLOBAL)
    function = ctypes.CDLL(_paddle_method()).paddle_search
    function.argtypes = [*[ctypes.c_void_p] * 5, *[ctypes.c_size_t] * 3, ctypes.c_void_p]
    return function


@cache
def cutlass_gemm_dequant(dependent_launch):
    function = ctypes.CDLL(_cutlass(dependent_launch)).cutlass_gemm_dequant
    function.argtypes = [*[ctypes.c_void_p] * 5, *[ctypes.c_int] * 3, ctypes.c_void_p]
    return function


@cache
def cutlass_sm80():
    function = ctypes.CDLL(_cutlass_sm80()).cutlass_sm80
    pointer, number = ctypes.c_void_p, ctypes.c_int
    function.argtypes = [number, *[pointer] * 3, ctypes.c_float, *[number] * 3, pointer]
    return function


if __name__ == "__main__":
    with ThreadPoolExecutor() as pool:
        print(_paddle_method(), _cutlass_sm80(), *pool.map(_cutlass, (False, True)), sep="\n")
