"""The arguments of a user's kernel: dense arrays on one GPU, and numbers."""

from collections.abc import Sequence
from numbers import Number
from typing import Any

from lttune.cuda.arrays import device_of, kind_of
from lttune.errors import ArgumentError

# The place among the arguments, dtype and shape of each array.
Signature = tuple[tuple[int, Any, tuple[int, ...]], ...]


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
        self.signature: Signature = tuple((at, a.dtype, a.shape) for at, a in self.arrays.items())

    def stream(self) -> int:
        first_type: type = type(self.first)
        return kind_of(first_type).stream(self.device)
