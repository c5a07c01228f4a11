"""The GEMM calls that another program recorded, and which of them can be tuned as they ran."""

import warnings
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from lttune.core.dtypes import FP8, GEMM_DTYPES, HALF_DTYPES, out_dtypes
from lttune.core.problem import Shape
from lttune.core.variant import Variant, checked_form
from lttune.errors import ArgumentError, CacheWarning, FileError
from lttune.workloads.grids import MAX_SHAPES

ROW_SCALES = ("aScaleMode=OUTER_VEC_32F", "bScaleMode=OUTER_VEC_32F")
# The dtypes of the inputs and the output that can be tuned, and the extras that each may have.
TUNABLE: dict[tuple[str, str], tuple[str, ...]] = {
    ("int8", "int32"): (),
    **{(dtype, out): ("bias",) for dtype in HALF_DTYPES for out in out_dtypes(dtype)},
    **{(FP8, out): ("bias", "aScale", "bScale", *ROW_SCALES) for out in out_dtypes(FP8)},
}
# Column-major, with the weights as A and transposed: row-major x [M, K] and w [N, K].
TUNED_LAYOUT = "TN"


@dataclass(frozen=True, slots=True)
class Call:
    """Sizes are ours: a column-major library's m is our N, and its n our M."""

    m: int
    k: int
    n: int
    dtype: str
    out_dtype: str
    layout: str = TUNED_LAYOUT
    is_batched: bool = False
    is_padded: bool = False
    extras: tuple[str, ...] = ()  # All that it does beyond the product, such as "bias".
    hides_beta: bool = False  # The record cannot say whether it adds to its output.
    count: int = 1

    @property
    def shape(self) -> Shape:
        """Only for a call without an obstacle."""
        variant = Variant(row_scales=ROW_SCALES[0] in self.extras, bias="bias" in self.extras)
        return Shape(
            self.m, self.k, self.n, *checked_form(self.dtype, self.out_dtype, str(variant))
        )


@dataclass(frozen=True, slots=True)
class Unreadable:
    """Calls whose record was cut short or overwritten."""

    count: int = 1


def input_dtype(a: str, b: str) -> str:
    return a if a == b else f"{a} x {b}"


def obstacle(call: Call) -> str | None:
    """The first reason why tuning the call's shape would tune some other problem."""
    allowed = TUNABLE.get((call.dtype, call.out_dtype))
    if allowed is None:
        return f"dtype {call.dtype} to {call.out_dtype}"
    if call.is_batched:
        return "batches"
    if call.layout != TUNED_LAYOUT:
        return f"layout {call.layout}"
    if call.is_padded:
        return "padded leading dimensions"
    if lacking := [extra for extra in call.extras if extra not in allowed]:
        return " and ".join(lacking)
    if (ROW_SCALES[0] in call.extras) != (ROW_SCALES[1] in call.extras):
        return "a scale for each row of one input alone"
    try:
        Shape.checked(call.m, call.k, call.n)
    except ArgumentError:
        return "sizes outside the limits"
    return None


def tunable_shapes(calls: Iterable[Call | Unreadable], source: Path | str) -> Counter[Shape]:
    """Each shape's calls, in order of first use. Warns of the other calls, counted by reason."""
    shapes: Counter[Shape] = Counter()
    left_out: Counter[str] = Counter()
    total = hiding_beta = 0
    for call in calls:
        total += call.count
        if isinstance(call, Unreadable):
            left_out["a damaged line"] += call.count
        elif reason := obstacle(call):
            left_out[reason] += call.count
        else:
            shapes[call.shape] += call.count
            hiding_beta += call.count * call.hides_beta
            if len(shapes) > MAX_SHAPES:
                raise FileError(f"{source} has over {MAX_SHAPES} shapes, which is the limit")
    counts = ", ".join(f"{count} with {reason}" for reason, count in left_out.most_common())
    if not shapes:
        dtypes = ", ".join(GEMM_DTYPES)
        raise FileError(
            f"{source} has no call that can be tuned as it ran: {counts}. "
            f"lttune tunes {dtypes} in the layout {TUNED_LAYOUT}, without batches or padding"
        )
    if left_out:
        message = (
            f"{source}: left out {left_out.total()} of {total} calls, "
            f"which cannot be tuned as they ran: {counts}"
        )
        warnings.warn(message, CacheWarning, stacklevel=3)
    if hiding_beta:
        message = (
            f"{source}: the log does not show beta for {hiding_beta} of {total} calls; "
            "they are tuned as plain products, with beta = 0"
        )
        warnings.warn(message, CacheWarning, stacklevel=3)
    return shapes
