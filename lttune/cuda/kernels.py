"""Loading our kernels through CuPy, and launching them through the driver.

Each kernel takes one struct, packed by the caller. Going straight to cuLaunchKernelEx halves
the host time of a CuPy call, and allows clusters and dependent launch.
"""

import ctypes
import struct
from collections.abc import Callable
from ctypes import byref, c_char_p, c_int, c_uint32, c_uint64, c_void_p
from functools import cache, lru_cache
from typing import Any

from lttune.cuda import driver, nvrtc
from lttune.cuda.driver import Gpu
from lttune.cuda.libraries import cupy_errors, load_cupy, load_driver
from lttune.cuda.nvrtc import Build

FIRST_ARCH_WITH_CLUSTERS = 90

# CUlaunchConfig: grid, block, shared bytes, stream, attributes and their count.
LAUNCH_CONFIG = struct.Struct("7I4xQQI4x")
# CUlaunchAttribute: an id, and a union of 64 bytes.
_ATTRIBUTE = struct.Struct("I4x3I52x")
_CLUSTER_DIMENSION, _PROGRAMMATIC_STREAM_SERIALIZATION = 4, 6
_SHARED_SIZE_BYTES, _MAX_DYNAMIC_SHARED_SIZE_BYTES = 1, 8


@cache
def _module(gpu: Gpu, build: Build) -> Any:
    return load_cupy().RawModule(path=str(nvrtc.cubin_path(build, gpu.arch)))


@cache
def function(gpu: Gpu, build: Build, name: str) -> c_void_p:
    with gpu.active(), cupy_errors(f"loading {build}"):
        loaded = c_void_p(_module(gpu, build).get_function(name).kernel.ptr)
        dynamic = gpu.shared_bytes - driver.query("cuFuncGetAttribute", _SHARED_SIZE_BYTES, loaded)
        driver.call("cuFuncSetAttribute", loaded, _MAX_DYNAMIC_SHARED_SIZE_BYTES, dynamic)
    return loaded


def dependent_attributes(gpu: Gpu, dependent: bool) -> list[bytes]:
    is_on = dependent and gpu.arch >= FIRST_ARCH_WITH_CLUSTERS
    return [_ATTRIBUTE.pack(_PROGRAMMATIC_STREAM_SERIALIZATION, 1, 0, 0)] * is_on


class Kernel:
    """A kernel with its block size, dynamic shared memory and cluster size.

    A `dependent` kernel may start before the one ahead of it has ended, so it must call
    wait_for_previous_kernel. `name` defaults to that of the source file.
    """

    def __init__(
        self,
        gpu: Gpu,
        build: Build,
        threads: int,
        *,
        name: str | None = None,
        shared_bytes: int = 0,
        cluster: int = 1,
        dependent: bool = False,
    ) -> None:
        self._build, self._cluster = build, cluster
        self._function = function(gpu, build, name or build.name)
        self._block = threads, 1, 1, shared_bytes
        self._attributes = []
        if cluster > 1:
            self._attributes.append(_ATTRIBUTE.pack(_CLUSTER_DIMENSION, cluster, 1, 1))
        self._attributes += dependent_attributes(gpu, dependent)

    def resident_clusters(self) -> int:
        """How many clusters the GPU runs at once. They cannot span its groups of SMs."""
        attribute = ctypes.create_string_buffer(
            _ATTRIBUTE.pack(_CLUSTER_DIMENSION, self._cluster, 1, 1)
        )
        config = LAUNCH_CONFIG.pack(
            self._cluster, 1, 1, *self._block, 0, ctypes.addressof(attribute), 1
        )
        count = c_int()
        arguments = byref(count), self._function, config
        driver.call("cuOccupancyMaxActiveClusters", *arguments, about=self._build)
        return count.value

    def launcher(self, blocks: int) -> Callable[[int, bytes], None]:
        """Return launch(stream, argument). It keeps no state, so threads may share it."""
        attributes = ctypes.create_string_buffer(b"".join(self._attributes), 2 * _ATTRIBUTE.size)
        launch_kernel, function = load_driver().cuLaunchKernelEx, self._function

        @lru_cache(maxsize=64)
        def config(stream: int) -> bytes:
            listed = ctypes.addressof(attributes), len(self._attributes)
            return LAUNCH_CONFIG.pack(blocks, 1, 1, *self._block, stream, *listed)

        def launch(stream: int, argument: bytes) -> None:
            if status := launch_kernel(config(stream), function, byref(c_char_p(argument)), None):
                raise driver.failure("cuLaunchKernelEx", status, self._build)

        return launch


@lru_cache(maxsize=4096)
def tensor_map(address: int, rows: int, row_bytes: int, stride_bytes: int, box_rows: int) -> bytes:
    """Describe an int8 matrix to TMA, in swizzled boxes of `box_rows` by 128 bytes."""
    uint8, no_interleave, swizzle_128, promote_256, zero_fill = 0, 0, 3, 3, 0
    buffer = ctypes.create_string_buffer(128 + 64)
    offset = -ctypes.addressof(buffer) % 64
    driver.call(
        "cuTensorMapEncodeTiled",
        byref(buffer, offset),
        uint8,
        2,
        c_void_p(address),
        (c_uint64 * 2)(row_bytes, rows),
        (c_uint64 * 1)(stride_bytes),
        (c_uint32 * 2)(128, box_rows),
        (c_uint32 * 2)(1, 1),
        *(no_interleave, swizzle_128, promote_256, zero_fill),
        about=f"{rows} rows of {row_bytes} bytes",
    )
    return buffer.raw[offset : offset + 128]
