"""How activations become 8 bits."""

from typing import NamedTuple

from lttune.core.dtypes import FP8

# `rotate` mixes each run of this many inputs. Those after the last whole run stay as they are.
ROTATION_BLOCK = 64
# int8 rows that start on a multiple of this many bytes run on the fast kernels without a copy.
ROW_BYTES = 16

# A value less its zero point is up to 255, and a sum of K products with -128 must fit in int32.
MAX_ZERO_POINT_K = (2**31 - 1) // (255 * 128)


class Scheme(NamedTuple):
    """The default is dynamic, symmetric, and with a scale for each token."""

    static: bool = False  # The scale and the zero point are given, and not found from the values.
    per_tensor: bool = False  # A dynamic range is that of all tokens together.
    asymmetric: bool = False
    rotate: bool = False
    fp8: bool = False  # e4m3, and not int8. It has no zero points.

    @property
    def dtype(self) -> str:
        return FP8 if self.fp8 else "int8"


def padded_length(k: int) -> int:
    return k + -k % ROW_BYTES
