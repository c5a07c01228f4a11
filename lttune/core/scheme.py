"""How activations become 8 bits."""

from typing import NamedTuple

from lttune.core.dtypes import FP8
from lttune.errors import ArgumentError

# A rotation is an orthonormal Hadamard transform (Sylvester's) of each block of a row, and is named
# by the size of its blocks. 0 is none. A narrow one leaves what follows the last whole block alone.
NARROW_ROTATIONS = (8, 16, 32, 64, 128, 256)
# The wide one cuts that rest into smaller powers of two, the largest first, down to WIDE_GROUP. It
# first negates input i if `i & (i >> 1) & 0x155` has an odd count of set bits. Without such signs,
# an offset that all inputs share, as after a ReLU, would pile up on one of them.
WIDE_ROTATION, WIDE_GROUP = 1024, 32
ROTATIONS = (0, *NARROW_ROTATIONS, WIDE_ROTATION)

# int8 rows that start on a multiple of this many bytes run on the fast kernels without a copy.
ROW_BYTES = 16

# A value less its zero point is up to 255, and a sum of K products with -128 must fit in int32.
MAX_ZERO_POINT_K = (2**31 - 1) // (255 * 128)


class Scheme(NamedTuple):
    """The default is dynamic, symmetric, and with a scale for each token."""

    static: bool = False  # The scale and the zero point are given, and not found from the values.
    per_tensor: bool = False  # A dynamic range is that of all tokens together.
    asymmetric: bool = False
    rotation: int = 0
    fp8: bool = False  # e4m3, and not int8. It has no zero points.

    @property
    def dtype(self) -> str:
        return FP8 if self.fp8 else "int8"


def rotation_of(rotate: bool | int | None, usual: int = 64) -> int:
    """What a caller's `rotate` asks for. True is the `usual` one.

    Whoever makes the weights chooses the wide one. For given weights it is 64, as stored ones have.
    """
    rotation = usual if rotate == 1 else rotate or 0
    if rotation not in ROTATIONS:
        sizes = ", ".join(map(str, ROTATIONS[1:]))
        raise ArgumentError(f"rotate must be True, False or one of {sizes}, not {rotate!r}")
    return int(rotation)


def quantized_length(k: int) -> int:
    """The bytes that a token takes once it is quantised, with its scale and its zero point."""
    return padded_length(k) + 8


def padded_length(k: int) -> int:
    return k + -k % ROW_BYTES
