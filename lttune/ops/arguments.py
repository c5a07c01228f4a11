"""Checking the layouts of a caller's arrays. Every error names the argument."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from lttune.core.forms import dtype_name
from lttune.core.problem import DEQUANT_DTYPES, ITEM_BYTES, MAX_K
from lttune.cuda.arrays import ArrayKind, Layout
from lttune.errors import ArgumentError

# An array's layout, a float's bits, None if absent, or the type of anything else.
Described = Layout | bytes | type | None

# The kernels count rows and columns, rounded up to their tiles, in int32.
MAX_ROWS = 2**31 - 2**16


class Alignments(NamedTuple):
    """The bytes on which x and w start, the output does, and the scales and bias do."""

    inputs: int
    output: int
    terms: int


@dataclass(frozen=True)
class Array:
    name: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # In elements.
    dtype: str


class Checker:
    """Checks each argument against x, which sets the array library and the device."""

    def __init__(self, kind: ArrayKind, x: Described) -> None:
        self.kind = kind
        self.device = x[3] if isinstance(x, tuple) else -1

    def array(self, name: str, described: Described, dtypes: tuple[str, ...]) -> Array:
        if not isinstance(described, tuple):
            found = {bytes: "float", type(None): "None"}.get(type(described)) or getattr(
                described, "__name__", ""
            )
            raise ArgumentError(f"{name} must be a {self.kind.name} array like x, not {found}")
        shape, strides, dtype, device = described
        if device < 0:
            raise ArgumentError(f"{name} must be on a GPU")
        if device != self.device:
            raise ArgumentError(f"{name} is on GPU {device}, but x is on GPU {self.device}")
        if (dtype := dtype_name(dtype)) not in dtypes:
            raise ArgumentError(f"{name} must be {' or '.join(dtypes)}, not {dtype}")
        unit = ITEM_BYTES[dtype] if self.kind.strides_are_bytes else 1
        if any(stride % unit for stride in strides):
            raise ArgumentError(f"{name} has strides of {strides} bytes, which split its elements")
        return Array(name, tuple(shape), tuple(stride // unit for stride in strides), dtype)

    def matrix(self, name: str, described: Described, dtypes: tuple[str, ...]) -> Array:
        return self.rows(self.array(name, described, dtypes))

    @staticmethod
    def rows(array: Array) -> Array:
        name = array.name
        if len(array.shape) != 2:
            raise ArgumentError(f"{name} must have 2 dimensions, not the shape {list(array.shape)}")
        rows, columns = array.shape
        if max(rows, columns) > MAX_ROWS:
            raise ArgumentError(f"{name} has more than {MAX_ROWS} rows or columns")
        if rows and columns > 1 and array.strides[1] != 1:
            raise ArgumentError(
                f"{name} must be row-major, with adjacent columns; make a contiguous copy"
            )
        # The stride of a lone row means nothing, and libraries put anything there.
        row_stride = array.strides[0] if rows > 1 and columns else columns
        return Array(name, array.shape, (row_stride, 1), array.dtype)

    @staticmethod
    def starts_whole(name: str, alignment_bytes: int, dtype: str) -> None:
        if alignment_bytes % ITEM_BYTES[dtype]:
            raise ArgumentError(f"{name} must start on a whole {dtype}")

    @staticmethod
    def int8_sums(k: int) -> None:
        if k > MAX_K:
            raise ArgumentError(
                f"x and w have K = {k}, which could overflow int32; the limit is {MAX_K}"
            )

    def vector(
        self, name: str, described: Described, count: int, dtypes: tuple[str, ...]
    ) -> tuple[int, str]:
        """The stride and dtype of one value, a vector or a column."""
        array = self.array(name, described, dtypes)
        long_axes = [axis for axis, size in enumerate(array.shape) if size != 1]
        if not long_axes:
            return 0, array.dtype
        if len(long_axes) > 1 or array.shape[long_axes[0]] != count:
            raise ArgumentError(f"{name} must hold 1 or {count} values, not {list(array.shape)}")
        return array.strides[long_axes[0]], array.dtype

    def scale(self, name: str, described: Described, count: int) -> tuple[int, float]:
        """The stride of a scale, and the value that serves if it is no array."""
        if described is None:
            return 0, 1.0
        if isinstance(described, bytes):
            return 0, memoryview(described).cast("f")[0]
        return self.vector(name, described, count, ("float32",))[0], 1.0

    def out_dtype(
        self, asked: Any, out: Described, allowed: tuple[str, ...] = DEQUANT_DTYPES
    ) -> str:
        if asked is None:
            return allowed[0] if out is None else self.array("out", out, allowed).dtype
        if (name := dtype_name(asked)) not in allowed:
            raise ArgumentError(f"out_dtype must be {' or '.join(allowed)}, not {name}")
        return name

    def output_stride(
        self, out: Described, dtype: str, shape: tuple[int, int], alignment_bytes: int
    ) -> int:
        if out is None:
            return shape[1]
        y = self.matrix("out", out, (dtype,))
        if y.shape != shape:
            raise ArgumentError(f"out must be {list(shape)}, not {list(y.shape)}")
        if y.strides[0] < shape[1]:
            raise ArgumentError("out must have ascending rows that do not overlap")
        self.starts_whole("out", alignment_bytes, dtype)
        return y.strides[0]
