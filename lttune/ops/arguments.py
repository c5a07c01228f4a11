"""Checking the layouts of a caller's arrays. Every error names the argument."""

from array import array as packed
from collections.abc import Iterable
from numbers import Integral, Real
from typing import Any, NamedTuple

from lttune.core.call import GATES, TERMS, TermLayout
from lttune.core.dtypes import DEQUANT_DTYPES, ITEM_BYTES, dtype_name
from lttune.core.problem import MAX_K
from lttune.core.scheme import MAX_ZERO_POINT_K, padded_length
from lttune.cuda.arrays import ArrayKind, Layout
from lttune.errors import ArgumentError

# An array's layout, None if absent, or the type of anything else, such as a number.
Described = Layout | type | None

# The kernels count rows and columns, rounded up to their tiles, in int32.
MAX_ROWS = 2**31 - 2**16


class Array(NamedTuple):
    name: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # In elements.
    dtype: str
    alignment_bytes: int


class Arguments(NamedTuple):
    """All that a call says but its addresses. The first sets the array library and the device."""

    kind: ArrayKind
    layouts: Any  # A named tuple, such as Operands, of Described.
    alignments_bytes: Any
    asked_out_dtype: Any = None

    @property
    def device(self) -> int:
        return int(self.layouts[0][3]) if isinstance(self.layouts[0], tuple) else -1

    @property
    def numbers(self) -> tuple[tuple[int, str], ...]:
        """The places and names of the operands that are no arrays."""
        named = enumerate(self.layouts._fields)
        return tuple([(at, name) for at, name in named if isinstance(self.layouts[at], type)])

    def has(self, name: str) -> bool:
        return getattr(self.layouts, name, None) is not None

    def array(self, name: str, dtypes: tuple[str, ...]) -> Array:
        if not isinstance(layout := getattr(self.layouts, name), tuple):
            found = "None" if layout is None else layout.__name__
            raise ArgumentError(f"{name} must be a {self.kind.name} array like x, not {found}")
        shape, strides, dtype, device = layout
        if device < 0:
            raise ArgumentError(f"{name} must be on a GPU")
        if device != self.device:
            raise ArgumentError(f"{name} is on GPU {device}, but x is on GPU {self.device}")
        if (dtype := dtype_name(dtype)) not in dtypes:
            raise ArgumentError(f"{name} must be {' or '.join(dict.fromkeys(dtypes))}, not {dtype}")
        item_bytes, alignment_bytes = ITEM_BYTES[dtype], getattr(self.alignments_bytes, name)
        if alignment_bytes % item_bytes:
            raise ArgumentError(f"{name} must start on a whole {dtype}")
        if self.kind.strides_are_bytes:
            if any(stride % item_bytes for stride in strides):
                raise ArgumentError(
                    f"{name} has strides of {strides} bytes, which split its elements"
                )
            strides = tuple([stride // item_bytes for stride in strides])
        return Array(name, tuple(shape), strides, dtype, alignment_bytes)

    def matrix(self, name: str, dtypes: tuple[str, ...]) -> Array:
        return as_rows(self.array(name, dtypes))

    def out_dtype(self, allowed: tuple[str, ...] = DEQUANT_DTYPES) -> str:
        if self.asked_out_dtype is None:
            return self.array("out", allowed).dtype if self.has("out") else allowed[0]
        if (name := dtype_name(self.asked_out_dtype)) not in allowed:
            raise ArgumentError(f"out_dtype must be {' or '.join(allowed)}, not {name}")
        return name

    def out_stride(self, dtype: str, shape: tuple[int, int]) -> int:
        if not self.has("out"):
            return shape[1]
        out = self.matrix("out", (dtype,))
        if out.shape != shape:
            raise ArgumentError(f"out must be {list(shape)}, not {list(out.shape)}")
        if out.strides[0] < shape[1]:
            raise ArgumentError("out must have ascending rows that do not overlap")
        return out.strides[0]

    def terms(
        self,
        m: int,
        n: int,
        out_dtype: str,
        *,
        names: Iterable[str] = TERMS,
        groups: int = 0,
        for_cublaslt: bool = False,
    ) -> tuple[TermLayout, ...]:
        """The terms that are present. With `groups`, those of the channels have a row for each."""
        found = []
        for name in names:
            if (layout := getattr(self.layouts, name)) is None:
                continue
            term = TERMS[name]
            is_grouped = groups and not term.is_per_token
            number = Integral if term.dtype == "int32" else Real
            is_number = isinstance(layout, type) and issubclass(layout, number)
            if is_number and term.may_be_number and not is_grouped:
                found.append(TermLayout(name, 0, term.dtype, is_number=True))
                continue
            dtypes = (
                (term.dtype, out_dtype)[for_cublaslt:] if term.may_have_out_dtype else (term.dtype,)
            )
            array = self.array(name, dtypes)
            group_stride, stride = (
                _grouped_strides(array, groups, n)
                if is_grouped
                else (0, vector_stride(array, m if term.is_per_token else n))
            )
            found.append(
                TermLayout(name, stride, array.dtype, False, group_stride, array.alignment_bytes)
            )
        return tuple(found)


def number_bits(name: str, number: Any) -> int:
    """What a launch gets for an operand that is a number."""
    try:
        bits = packed("i" if TERMS[name].dtype == "int32" else "f", [number])
    except OverflowError:
        raise ArgumentError(f"{name} is {number}, which no {TERMS[name].dtype} holds") from None
    return int.from_bytes(bits, "little")


def as_rows(array: Array) -> Array:
    name, shape, strides, dtype, alignment_bytes = array
    if len(shape) != 2:
        raise ArgumentError(f"{name} must have 2 dimensions, not the shape {list(shape)}")
    rows, columns = shape
    if max(rows, columns) > MAX_ROWS:
        raise ArgumentError(f"{name} has more than {MAX_ROWS} rows or columns")
    if rows and columns > 1 and strides[1] != 1:
        raise ArgumentError(
            f"{name} must be row-major, with adjacent columns; make a contiguous copy"
        )
    # The stride of a lone row means nothing, and libraries put anything there. An aligned
    # one spares an int8 row a copy.
    lone_stride = padded_length(columns) if dtype == "int8" else columns
    row_stride = strides[0] if rows > 1 and columns else lone_stride
    return Array(name, shape, (row_stride, 1), dtype, alignment_bytes)


def vector_stride(array: Array, count: int) -> int:
    """Of one value, a vector or a column."""
    if not (long_axes := [axis for axis, size in enumerate(array.shape) if size != 1]):
        return 0
    if len(long_axes) > 1 or array.shape[long_axes[0]] != count:
        raise ArgumentError(f"{array.name} must hold 1 or {count} values, not {list(array.shape)}")
    return array.strides[long_axes[0]]


def _grouped_strides(array: Array, groups: int, n: int) -> tuple[int, int]:
    if array.shape not in ((groups, n), (groups, 1), (groups, n, 1), (groups, 1, 1)):
        found = list(array.shape)
        raise ArgumentError(f"{array.name} must be [{groups}, {n}] or [{groups}, 1], not {found}")
    return array.strides[0], array.strides[1] * (array.shape[1] > 1)


def check_int8_sums(k: int, has_zero_points: bool = False) -> None:
    if k > (limit := MAX_ZERO_POINT_K if has_zero_points else MAX_K):
        raise ArgumentError(
            f"x and w have K = {k}, which could overflow int32; the limit is {limit}"
            + " with zero points" * has_zero_points
        )


def channels_of(rows: int, gate: str) -> int:
    """The columns of the output, for so many rows of w."""
    if not gate:
        return rows
    if gate not in GATES:
        raise ArgumentError(f"gate must be {' or '.join(GATES)}, not {gate!r}")
    if rows % 2:
        raise ArgumentError(f"with a gate, w has as many ups as gates, so not N = {rows}")
    return rows // 2
