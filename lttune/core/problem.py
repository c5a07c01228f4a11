"""What gets tuned: M tokens, K inputs and N outputs, under one operation."""

import operator
from dataclasses import dataclass
from typing import NamedTuple, SupportsIndex

from lttune.core.variant import Variant
from lttune.errors import ArgumentError

# A sum of K products of -128 and -128 must fit in int32.
MAX_K = (2**31 - 1) // 128**2
# The largest M and N of a workload. Anything above is a typing mistake.
MAX_SIZE = 2**24

# The operation of a user's own kernel. A cache holds its winner, but not its source.
USER_KERNEL = "kernel"


def checked_int(name: str, value: SupportsIndex) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise ArgumentError(f"{name} must be a whole number, not {value!r}") from None


def checked_size(name: str, value: SupportsIndex) -> int:
    """Return `value` as an int, if it can be the M, K or N that `name` says it is."""
    size = checked_int(name, value)
    if name == "K" and size > MAX_K:
        raise ArgumentError(f"K = {size} could overflow int32; the limit is {MAX_K}")
    if not 1 <= size <= MAX_SIZE:
        raise ArgumentError(f"{name} must be from 1 to {MAX_SIZE}, not {size}")
    return size


@dataclass(frozen=True, slots=True)
class Shape:
    """One GEMM of a workload: x is [M, K], w is [N, K] and the result is [M, N].

    lttune.core.variant says which values of the last three fields go together.
    """

    m: int
    k: int
    n: int
    dtype: str = "int8"
    out_dtype: str = ""  # Empty leaves it to the sweep's options.
    variant: str = ""

    @classmethod
    def checked(cls, m: SupportsIndex, k: SupportsIndex, n: SupportsIndex, *form: str) -> "Shape":
        return cls(checked_size("M", m), checked_size("K", k), checked_size("N", n), *form)

    @property
    def form(self) -> tuple[str, str, str]:
        return self.dtype, self.out_dtype, self.variant


class Problem(NamedTuple):
    """A shape under one operation. A lookup buckets M and matches the rest exactly."""

    m: int
    k: int
    n: int
    op: str = "gemm"
    dtype: str = "int8"
    out_dtype: str = "int32"
    variant: str = ""

    @property
    def shape(self) -> Shape:
        return Shape(self.m, self.k, self.n, self.dtype)

    @property
    def operations(self) -> int:
        """0 if unknown."""
        return 0 if self.op == USER_KERNEL else 2 * self.m * self.k * self.n

    def __str__(self) -> str:
        form = [self.dtype] * (self.dtype != "int8")
        form += [self.variant] * bool(
            self.variant and not Variant.of(self.variant).constant_weights
        )
        return " ".join([self.op, *form, f"M={self.m} K={self.k} N={self.n}"])
