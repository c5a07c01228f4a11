"""Launching a user's kernel, whose parameters and grid can be anything."""

import ctypes
import itertools
import struct
from collections.abc import Sequence
from ctypes import c_char_p
from numbers import Integral
from typing import Any

from lttune.cuda import driver, functions
from lttune.cuda.driver import Gpu
from lttune.cuda.libraries import bindings, load_driver
from lttune.cuda.nvrtc import Build
from lttune.errors import ArgumentError, SetupError

_INTEGERS, _FLOATS = {1: "b", 2: "h", 4: "i", 8: "q"}, {4: "f", 8: "d"}
_LAUNCH_FORM = "launch must return (grid, block), (grid, block, shared bytes) or None"


def _parameter_sizes(function: int) -> list[int]:
    if not hasattr(load_driver(), "cuFuncGetParamInfo"):
        raise SetupError("lttune.Kernel needs a driver for CUDA 12.4 or later")
    # The first index past the last parameter is refused.
    answers = (bindings("driver").cuFuncGetParamInfo(function, i) for i in itertools.count())
    return [size for _, _, size in itertools.takewhile(lambda answer: not answer[0], answers)]


def packed(place: int, value: Any, size_bytes: int) -> bytes:
    """Python's numbers take the parameter's size, with a sign; NumPy's must have it."""
    try:
        if hasattr(value, "tobytes"):
            return bytes(memoryview(value.tobytes()).cast("B", [size_bytes]))
        return struct.pack((_INTEGERS if isinstance(value, int) else _FLOATS)[size_bytes], value)
    except (KeyError, TypeError, OverflowError, struct.error):
        raise ArgumentError(
            f"argument {place}, {value!r}, does not fit its parameter of {size_bytes} bytes"
        ) from None


def launch_sizes(answer: Any) -> list[int]:
    """The grid, the block and the bytes of shared memory, from what a user's function returned."""
    try:
        grid, block, shared_bytes = (*answer, 0) if len(answer) == 2 else answer
        shapes = [tuple(each) if isinstance(each, Sequence) else (each,) for each in (grid, block)]
    except (TypeError, ValueError):
        raise ArgumentError(f"{_LAUNCH_FORM}, not {answer!r}") from None
    sizes = [*(size for each in shapes for size in (*each, *[1] * (3 - len(each)))), shared_bytes]
    if len(sizes) != 7 or not all(isinstance(s, Integral) and 0 <= int(s) < 2**31 for s in sizes):
        raise ArgumentError(f"{_LAUNCH_FORM}, of whole numbers below 2^31, not {answer!r}")
    return list(map(int, sizes))


class UserFunction:
    def __init__(self, gpu: Gpu, build: Build, dependent: bool) -> None:
        self._build, self._function = build, functions.load(gpu, build, build.name)
        self._sizes = _parameter_sizes(self._function)
        self._attributes = functions.attributes(gpu, dependent)

    def launch(self, stream: int, sizes: Sequence[int], values: Sequence[Any]) -> None:
        if len(values) != len(self._sizes):
            counts = f"{len(self._sizes)} arguments, not {len(values)}"
            raise ArgumentError(f"{self._build.source} takes {counts}")
        arguments = (c_char_p * len(values))(*map(packed, itertools.count(), values, self._sizes))
        if all(sizes[:3]):
            config = functions.launch_config(sizes, stream, self._attributes)
            launch = config, self._function, ctypes.addressof(arguments), 0
            driver.call("cuLaunchKernelEx", *launch, about=self._build)
