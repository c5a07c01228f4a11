"""The little that the runtime needs from a caller's CuPy or PyTorch arrays.

This is on the path of every call, so it reads attributes directly: DLPack alone would cost more
than the launch. PyTorch is never imported here; a caller who has a tensor has done that.
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import cache
from math import gcd, prod
from operator import attrgetter
from typing import Any

from lttune.core.call import FULL_ALIGNMENT
from lttune.cuda import driver
from lttune.cuda.libraries import cupy_errors, load_cupy
from lttune.errors import ArgumentError

# Shape, strides, dtype and device index (-1 off the GPU), as the array's own library has them.
Layout = tuple[tuple[int, ...], tuple[int, ...], Any, int]


@dataclass(frozen=True, eq=False)
class ArrayKind:
    name: str
    array_type: type
    strides_are_bytes: bool
    layout: Callable[[Any], Layout]
    address: Callable[[Any], int]
    stream: Callable[[int], int]  # The current stream of a device.
    dtype: Callable[[str], Any]
    empty: Callable[..., Any]  # From a shape, its dense strides and a dtype, on the current device.
    scratch: Callable[[int, int], Any]  # From its bytes and its stream; `int` gives its address.
    release: Callable[[Any], None]  # Scratch memory, once its last kernel is launched.
    device: Callable[[], int]  # The library's current one.
    using_device: Callable[[int], AbstractContextManager[Any]]

    def is_current(self, device: int) -> bool:
        """The library allocates on its own current device, and the driver launches on its own.

        They can differ: a new thread has no context, and PyTorch puts off some changes of device.
        """
        return self.device() == device and driver.is_current(device)

    @contextmanager
    def made_current(self, gpu: driver.Gpu) -> Iterator[None]:
        with self.using_device(gpu.index), gpu.active():
            yield


def dense_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple([prod(shape[axis + 1 :]) for axis in range(len(shape))])


def _torch_kind(torch: Any) -> ArrayKind:
    def shortcut(name: str) -> Any:
        """The public forms cost as much as a launch. A build for the CPU lacks these."""
        return getattr(torch._C, f"_cuda_{name}", None)

    return ArrayKind(
        name="PyTorch",
        array_type=torch.Tensor,
        strides_are_bytes=False,
        layout=lambda a: (a.shape, a.stride(), a.dtype, a.get_device()),
        address=torch.Tensor.data_ptr,
        stream=shortcut("getCurrentRawStream"),
        device=shortcut("getDevice"),
        using_device=torch.cuda.device,
        dtype=lambda name: getattr(torch, name),
        # The allocator of torch.compile's own code; it takes half the time of torch.empty.
        empty=torch._C._dynamo.guards._empty_strided_cuda,
        scratch=shortcut("cudaCachingAllocator_raw_alloc"),
        release=shortcut("cudaCachingAllocator_raw_delete"),
    )


def _cupy_kind(cupy: Any) -> ArrayKind:
    import ml_dtypes

    def empty(shape: tuple[int, ...], _strides: object, dtype: Any) -> Any:
        with cupy_errors("allocating the output"):
            return cupy.empty(shape, dtype)

    def scratch(size_bytes: int, _stream: int) -> Any:
        # CuPy's pool knows nothing of graphs and would lend captured memory out again, so under
        # capture the graph itself allocates.
        capturing = cupy.cuda.get_current_stream().is_capturing()
        with cupy_errors("allocating scratch memory"):
            return (cupy.cuda.malloc_async if capturing else cupy.cuda.alloc)(size_bytes)

    return ArrayKind(
        name="CuPy",
        array_type=cupy.ndarray,
        strides_are_bytes=True,
        layout=attrgetter("shape", "strides", "dtype", "data.device_id"),
        address=attrgetter("data.ptr"),
        stream=lambda device: cupy.cuda.get_current_stream(device).ptr,
        device=cupy.cuda.runtime.getDevice,
        using_device=cupy.cuda.Device,
        dtype=lambda name: cupy.dtype(getattr(ml_dtypes, name, name)),
        empty=empty,
        scratch=scratch,
        release=lambda _: None,  # It goes with its last reference.
    )


@cache
def _kind(library: str) -> ArrayKind:
    return _torch_kind(sys.modules["torch"]) if library == "torch" else _cupy_kind(load_cupy())


@cache
def kind_of(array_type: type) -> ArrayKind:
    for library, type_name in (("torch", "Tensor"), ("cupy", "ndarray")):
        if library in sys.modules and issubclass(
            array_type, getattr(sys.modules[library], type_name)
        ):
            return _kind(library)
    found = f"{array_type.__module__}.{array_type.__qualname__}"
    raise ArgumentError(f"x must be a CuPy array or a PyTorch tensor on the GPU, not {found}")


def device_of(values: Any) -> int:
    """The GPU that holds a CuPy or PyTorch array, or -1 for anything else."""
    values_type: type = type(values)
    try:
        return kind_of(values_type).layout(values)[3]
    except ArgumentError:
        return -1


def to_cupy(name: str, values: Any) -> Any:
    """A list or any library's array, on the current GPU. This waits for that library's stream."""
    import numpy

    cupy = load_cupy()
    try:
        if (device := device_of(values)) < 0:
            return cupy.asarray(numpy.asarray(values))
        driver.call("cuStreamSynchronize", kind_of(values.__class__).stream(device))
        return cupy.asarray(values)
    except (TypeError, ValueError, RuntimeError) as error:
        raise ArgumentError(f"{name} must be an array of numbers: {error}") from None


def describe(
    given: Sequence[Any],
) -> tuple[ArrayKind, tuple[Layout | type | None, ...], tuple[int, ...], list[int]]:
    """The library of the first array, and each one's layout, alignment in bytes and address."""
    first_type: type = type(given[0])
    kind, count = kind_of(first_type), len(given)
    array_type, layout_of, address_of = kind.array_type, kind.layout, kind.address
    layouts: list[Layout | type | None] = [None] * count
    addresses, bits = [0] * count, 0
    for at, array in enumerate(given):
        if array is None:
            continue
        if isinstance(array, array_type):
            layouts[at] = layout_of(array)
            addresses[at] = address = address_of(array)
            bits |= address
        else:
            layouts[at] = type(array)
    if bits % FULL_ALIGNMENT:
        return kind, tuple(layouts), tuple([gcd(a, FULL_ALIGNMENT) for a in addresses]), addresses
    return kind, tuple(layouts), (FULL_ALIGNMENT,) * count, addresses
