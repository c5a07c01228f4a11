"""Checked calls to the CUDA driver, and the GPUs that it reports."""

import ctypes
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from lttune.cuda.libraries import bindings, load_driver
from lttune.errors import CudaError, SetupError

# The first with int8 tensor cores. It runs cuBLASLt's algorithms.
OLDEST_ARCH = 75
# Our fused kernels need cp.async and the int8 mma.sync of this generation.
FIRST_ARCH_WITH_FUSED_KERNELS = 80
FIRST_ARCH_WITH_FP8 = 89
# What LTTUNE_ARCH may name, and the most shared memory that a block gets there.
_STAND_IN_SHARED_KIB = {75: 64, 80: 163, 86: 99, 89: 99}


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
    memory_bytes_per_cycle: float  # At the peak clocks of the memory and of the SMs.
    real_arch: int | None = None  # Set where LTTUNE_ARCH makes it pass for an older one.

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
        with nullcontext() if is_current(self.index) else self.active():
            exchange, relaxed = _capture_mode_switch()
            mode = ctypes.byref(ctypes.c_int(relaxed))
            exchange(mode)
            try:
                yield
            finally:
                exchange(mode)


@cache
def _capture_mode_switch() -> tuple[Callable[..., int], int]:
    """The function, to which not every release of the bindings can pass a mode, and that mode."""
    relaxed = bindings("driver").CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
    return load_driver().cuThreadExchangeStreamCaptureMode, int(relaxed)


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
        # The bus moves data on both edges of its clock.
        2
        * has("GLOBAL_MEMORY_BUS_WIDTH")
        / 8
        * has("MEMORY_CLOCK_RATE")
        / (has("CLOCK_RATE") or 1),
    )
    if gpu.arch < OLDEST_ARCH:
        raise SetupError(f"{gpu.name} is sm_{gpu.arch}; lttune needs sm_{OLDEST_ARCH} or later")
    return passing_for(gpu, asked) if (asked := os.environ.get("LTTUNE_ARCH")) else gpu


def passing_for(gpu: Gpu, asked: str) -> Gpu:
    """It gets another name too, so that its rows in a cache never pass for the real one's."""
    choices = {f"sm_{arch}": arch for arch in _STAND_IN_SHARED_KIB if arch < gpu.arch}
    choices[f"sm_{gpu.arch}"] = gpu.arch
    if (arch := choices.get(asked.strip().lower())) is None:
        raise SetupError(f"LTTUNE_ARCH must be {' or '.join(choices)} on {gpu.name}, not {asked!r}")
    if arch == gpu.arch:
        return gpu
    name = f"{gpu.name} as sm_{arch}"
    shared_bytes = min(gpu.shared_bytes, 1024 * _STAND_IN_SHARED_KIB[arch])
    return replace(gpu, name=name, arch=arch, shared_bytes=shared_bytes, real_arch=gpu.arch)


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


def is_current(index: int) -> bool:
    return current_context() == primary_context(index)


def is_capturing(stream: int) -> bool:
    return bool(call("cuStreamIsCapturing", stream))
