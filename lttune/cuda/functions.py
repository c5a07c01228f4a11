"""Loading a compiled kernel, and launching it.

The launch alone goes through ctypes, with its argument as ready-made bytes. That takes half the
host time of a CuPy call, and allows clusters and dependent launch.
"""

import struct
from collections.abc import Callable, Mapping, Sequence
from ctypes import byref, c_char_p, c_void_p, string_at
from functools import cache, lru_cache
from typing import Any, NamedTuple

from lttune.core.untracked import Untracked
from lttune.cuda import compiling, driver, structs
from lttune.cuda.driver import Gpu
from lttune.cuda.libraries import bindings, load_driver
from lttune.cuda.nvrtc import Build

FIRST_ARCH_WITH_CLUSTERS = 90
_TENSOR_MAP_BYTES = 128
# A CUlaunchConfig, of which a launch sets the count of blocks and the stream.
_CONFIG = struct.Struct("I28sP16s")


@cache
def _module(gpu: Gpu, build: Build) -> Any:
    return driver.call("cuModuleLoadData", compiling.cubin(gpu, build), about=build)


@cache
def load(gpu: Gpu, build: Build, name: str) -> int:
    """The driver's handle of a kernel, which may then use all the shared memory there is."""
    known = bindings("driver").CUfunction_attribute
    with gpu.preparing():
        loaded = driver.call("cuModuleGetFunction", _module(gpu, build), name.encode(), about=build)
        static = driver.call(
            "cuFuncGetAttribute", known.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, loaded
        )
        limit = known.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, gpu.shared_bytes - static
        driver.call("cuFuncSetAttribute", loaded, *limit)
    return int(loaded)


@cache
def attributes(gpu: Gpu, dependent: bool, cluster: int | None = None) -> list[Any]:
    api, found = bindings("driver"), []
    if cluster:
        found.append(size := api.CUlaunchAttribute())
        size.id = api.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        size.value.clusterDim.x, size.value.clusterDim.y, size.value.clusterDim.z = cluster, 1, 1
    if dependent and gpu.arch >= FIRST_ARCH_WITH_CLUSTERS:
        found.append(early := api.CUlaunchAttribute())
        early.id = api.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        early.value.programmaticStreamSerializationAllowed = 1
    return found


def launch_config(sizes: Sequence[int], stream: int, listed: list[Any]) -> Any:
    """`sizes` are three of the grid, three of the block, and the bytes of shared memory."""
    config = bindings("driver").CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = sizes[:3]
    config.blockDimX, config.blockDimY, config.blockDimZ, config.sharedMemBytes = sizes[3:]
    config.hStream, config.attrs, config.numAttrs = stream, listed, len(listed)
    return config


class Function(NamedTuple):
    """A kernel of cuda_src/ with its block size, dynamic shared memory and cluster size.

    A `dependent` kernel may start before the one ahead of it has ended, so it must call
    wait_for_previous_kernel. `name` defaults to that of the source file.
    """

    gpu: Gpu
    build: Build
    threads: int
    shared_bytes: int = 0
    cluster: int = 1
    dependent: bool = False
    name: str = ""

    def launcher(self, blocks: int, late: tuple[str, ...], fixed: Mapping[str, Any]) -> "Launcher":
        """`late` names the fields of the kernel's struct that each launch gives."""
        name = self.name or self.build.name
        template = structs.template(f"{self.build.source}.cu", name, late, fixed)
        return Launcher(_loaded(self), blocks, *template)


class _Loaded(NamedTuple):
    # cuLaunchKernelEx, the kernel's handle, and the rest of _CONFIG. A plain tuple unpacks faster.
    parts: tuple[Callable[..., int], c_void_p, bytes, bytes]
    config: Any  # It owns the memory that the last of them points to.
    build: Build


@cache
def _loaded(function: Function) -> _Loaded:
    gpu, build, threads, shared_bytes, cluster, dependent, name = function
    listed = attributes(gpu, dependent, cluster if cluster > 1 else None)
    config = launch_config((1, 1, 1, threads, 1, 1, shared_bytes), 0, listed)
    _, sizes, _, rest = _CONFIG.unpack(string_at(config.getPtr(), _CONFIG.size))
    handle = c_void_p(load(gpu, build, name or build.name))
    return _Loaded((load_driver().cuLaunchKernelEx, handle, sizes, rest), config, build)


class Packed(Untracked):
    """A launch with all its arguments."""

    launch_kernel: Callable[..., int]
    config: bytes
    handle: c_void_p
    pointer: bytes  # To `argument`.
    argument: bytes
    build: Build


class Tape(int):
    """It stands for the default stream, and keeps the packed launches instead of running them."""

    def __init__(self) -> None:
        self.launches: list[Packed] = []


class Launcher(Untracked):
    """Threads may share one."""

    loaded: _Loaded
    blocks: int
    packer: structs.Packer
    pieces: tuple[bytes, ...]

    def __call__(self, stream: int, late: tuple[Any, ...], _scratch: int = 0) -> None:
        """Any values after the late fields' are ignored."""
        launch_kernel, handle, sizes, listed = self.loaded.parts
        packer, pointer = self.packer, c_char_p()  # Setting its value is faster than passing it.
        pointer.value = argument = packer.pack(*packer.pick(self.pieces + late))
        config = _CONFIG.pack(self.blocks, sizes, stream, listed)
        if type(stream) is Tape:
            given = config, handle, bytes(pointer), argument
            stream.launches.append(Packed(launch_kernel, *given, self.loaded.build))
        elif status := launch_kernel(config, handle, byref(pointer), None):
            raise driver.failure("cuLaunchKernelEx", status, self.loaded.build)


@cache
def resident_clusters(function: Function) -> int:
    """How many clusters the GPU runs at once, if any. They cannot span its groups of SMs."""
    gpu, build, threads, shared_bytes, cluster, *_ = function
    sizes = cluster, 1, 1, threads, 1, 1, shared_bytes
    config = launch_config(sizes, 0, attributes(gpu, False, cluster))
    with gpu.preparing():
        api, handle = bindings("driver"), load(gpu, build, build.name)
        status, count = api.cuOccupancyMaxActiveClusters(handle, config)
    if status == api.CUresult.CUDA_ERROR_INVALID_CLUSTER_SIZE:
        return 0
    if status:
        raise driver.failure("cuOccupancyMaxActiveClusters", status, build)
    return int(count)


@cache
def _map_style() -> tuple[Any, ...]:
    """The arguments that are the same for every tensor map."""
    api = bindings("driver")
    return (
        api.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT8,
        [api.cuuint32_t(1)] * 2,
        api.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        api.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
        api.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
        api.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )


@lru_cache(maxsize=4096)
def tensor_map(address: int, boxed: tuple[int, int, int, int]) -> bytes:
    """Describe an int8 matrix to TMA, in swizzled boxes of `box_rows` by 128 bytes."""
    rows, row_bytes, stride_bytes, box_rows = boxed
    api, (dtype, *style) = bindings("driver"), _map_style()
    sizes = [api.cuuint64_t(row_bytes), api.cuuint64_t(rows)]
    strides, box = [api.cuuint64_t(stride_bytes)], [api.cuuint32_t(128), api.cuuint32_t(box_rows)]
    encoded = driver.call(
        "cuTensorMapEncodeTiled", dtype, 2, address, sizes, strides, box, *style, about=boxed
    )
    return string_at(encoded.getPtr(), _TENSOR_MAP_BYTES)
