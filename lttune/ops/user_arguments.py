"""The arguments of a user's kernel: dense arrays on one GPU, and numbers."""

import hashlib
import math
from collections.abc import Sequence
from numbers import Number
from typing import Any

from lttune.cuda.arrays import device_of, kind_of
from lttune.errors import ArgumentError
from lttune.forms import dtype_name
from lttune.ops.arguments import MAX_ROWS
from lttune.problem import USER_KERNEL, Problem


def address_of(name: str, array: Any) -> int:
    is_dense = array.flags.c_contiguous if hasattr(array, "flags") else array.is_contiguous()
    if not is_dense:
        raise ArgumentError(f"{name} must be contiguous")
    array_type: type = type(array)
    return kind_of(array_type).address(array)


class UserArguments:
    """`values` are what the kernel gets: each array's address, and the numbers as they are."""

    def __init__(self, given: Sequence[Any]) -> None:
        self.given, self.values = given, list(given)
        self.arrays = {at: each for at, each in enumerate(given) if not isinstance(each, Number)}
        if not self.arrays:
            raise ArgumentError("a kernel needs at least one array among its arguments")
        self.first = next(iter(self.arrays.values()))
        self.device = device_of(self.first)
        for at, array in self.arrays.items():
            if (device := device_of(array)) < 0:
                raise ArgumentError(
                    f"argument {at} must be a number, or a CuPy or PyTorch array on a GPU"
                )
            if device != self.device:
                raise ArgumentError(f"argument {at} is on GPU {device}, not {self.device}")
            self.values[at] = address_of(f"argument {at}", array)

    def stream(self) -> int:
        first_type: type = type(self.first)
        return kind_of(first_type).stream(self.device)

    def problem(self, name: str, source_digest: str) -> Problem:
        """M is the first array's first size. Its variant stands for all that must match."""
        kinds = [(at, dtype_name(a.dtype), tuple(a.shape[1:])) for at, a in self.arrays.items()]
        digest = hashlib.sha256(f"{source_digest} {kinds}".encode()).hexdigest()[:16]
        rows, *rest = self.first.shape or (1,)
        m, n = (max(1, min(size, MAX_ROWS)) for size in (rows, math.prod(rest)))
        dtype = dtype_name(self.first.dtype)
        return Problem(m, 1, n, USER_KERNEL, dtype, dtype, f"{name.lower()}_{digest}")
