"""Checked calls to the CUDA driver, and the GPUs that it reports."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

from lttune.cuda.libraries import bindings, load_driver
from lttune.errors import CudaError, SetupError

# Our kernels need cp.async and the int8 mma.sync of this generation.
OLDEST_ARCH = 80


def failure(function: str, status: int, about: object = None) -> CudaError:
    api = bindings("driver")
    text = api.cuGetErrorString(api.CUresult(status))[1] or b"unknown error"
    where = f" for {about}" if about else ""
    return CudaError(f"{function} failed{where}: {text.decode()} ({int(status)})")


def call(function: str, *arguments: object, about: object = None) -> Any:
    """Return the function's first result, if it has any."""
    load_driver()
    status, *results = getattr(bindings("driver"), function)(*arguments)
    if status:
        raise failure(function, status, about)
    return results[0] if results else None


def driver_version() -> str:
    """The newest CUDA that the driver supports."""
    version = call("cuDriverGetVersion")
    return f"{version // 1000}.{version % 1000 // 10}"


@dataclass(frozen=True, eq=False)
class Gpu:
    index: int
    name: str
    arch: int  # 90 for sm_90.
    sm_count: int
    l2_bytes: int
    shared_bytes: int  # The most that one block can have.

    @contextmanager
    def active(self) -> Iterator[None]:
        """Make this GPU the thread's current one, and restore the previous one afterwards."""
        call("cuCtxPushCurrent", primary_context(self.index))
        try:
            yield
        finally:
            call("cuCtxPopCurrent")

    @contextmanager
    def preparing(self) -> Iterator[None]:
        """Like `active`, and loading kernels or libraries does not break a graph being captured."""
        with self.active():
            # The bindings offer no way to pass a mode to this function.
            exchange = load_driver().cuThreadExchangeStreamCaptureMode
            relaxed = bindings("driver").CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
            mode = ctypes.byref(ctypes.c_int(int(relaxed)))
            exchange(mode)
            try:
                yield
            finally:
                exchange(mode)


def gpu_count() -> int:
    try:
        call("cuInit", 0)
    except CudaError as error:
        raise SetupError(f"no GPU: {error}. Check nvidia-smi and CUDA_VISIBLE_DEVICES") from error
    return int(call("cuDeviceGetCount"))


@cache
def get_gpu(index: int) -> Gpu:
    if index >= gpu_count():
        raise SetupError(f"there is no GPU {index}. Check nvidia-smi and CUDA_VISIBLE_DEVICES")
    device = call("cuDeviceGet", index)

    def has(name: str) -> int:
        attribute = getattr(bindings("driver").CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(call("cuDeviceGetAttribute", attribute, device))

    gpu = Gpu(
        index,
        call("cuDeviceGetName", 256, device).partition(b"\0")[0].decode(),
        10 * has("COMPUTE_CAPABILITY_MAJOR") + has("COMPUTE_CAPABILITY_MINOR"),
        has("MULTIPROCESSOR_COUNT"),
        has("L2_CACHE_SIZE"),
        has("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
    )
    if gpu.arch < OLDEST_ARCH:
        raise SetupError(f"{gpu.name} is sm_{gpu.arch}; lttune needs sm_{OLDEST_ARCH} or later")
    return gpu


def current_gpu() -> Gpu:
    """The GPU that this thread last chose in CuPy or PyTorch, else the first."""
    gpu_count()
    return get_gpu(int(call("cuCtxGetDevice")) if current_context() else 0)


@cache
def primary_context(index: int) -> int:
    """The context that CuPy and PyTorch use too."""
    return int(call("cuDevicePrimaryCtxRetain", call("cuDeviceGet", index)))


def current_context() -> int:
    """0 if this thread has none. Every launch asks, so this goes straight to the bindings."""
    return int(bindings("driver").cuCtxGetCurrent()[1] or 0)
