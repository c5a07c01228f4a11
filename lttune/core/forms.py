"""What a shape has besides its sizes: its dtypes and its variant, and which of them go together."""

import re
from typing import Any, NamedTuple

from lttune.core.problem import DEQUANT_DTYPES, FP8, HALF_DTYPES
from lttune.errors import ArgumentError

GEMM_DTYPES = ("int8", *HALF_DTYPES, FP8)
GATHER_DTYPES = ("int8", *HALF_DTYPES, "float32", "float64")
SHORT_NAMES = {
    "bf16": "bfloat16",
    "fp16": "float16",
    "fp8": FP8,
    "fp32": "float32",
    "fp64": "float64",
}
SCALES = ("tensor", "row")
# The routing kernel counts each expert's rows in shared memory.
MAX_GROUPS = 4096

_BIAS, _ROW_SCALES = "bias", "row_scales"
_GROUPED = re.compile(r"(groups|experts)([1-9][0-9]{0,8})")


def dtype_name(dtype: Any) -> str:
    """`float16` for that string, for `fp16`, and for NumPy's, CuPy's or PyTorch's object."""
    name = str(getattr(dtype, "__name__", dtype)).lower().removeprefix("torch.")
    return SHORT_NAMES.get(name, name)


def out_dtypes(dtype: str) -> tuple[str, ...]:
    """The float outputs that a product of such inputs may have, the usual one first."""
    return (dtype, "float32") if dtype in HALF_DTYPES else DEQUANT_DTYPES


class Terms(NamedTuple):
    """The variant of a float GEMM."""

    bias: bool = False
    row_scales: bool = False

    @classmethod
    def of(cls, variant: str) -> "Terms":
        return cls(_BIAS in variant, _ROW_SCALES in variant)

    def __str__(self) -> str:
        return "_".join([_ROW_SCALES] * self.row_scales + [_BIAS] * self.bias)


class Grouping(NamedTuple):
    """The variant of a gather-GEMM-scatter: a rulebook's groups, or routed experts."""

    groups: int
    is_routed: bool

    @classmethod
    def of(cls, variant: str) -> "Grouping | None":
        match = _GROUPED.fullmatch(variant)
        return cls(int(match[2]), match[1] == "experts") if match else None

    def __str__(self) -> str:
        return f"{'experts' if self.is_routed else 'groups'}{self.groups}"


def asked_variant(bias: bool, scales: str, groups: int | None, experts: int | None) -> str:
    """The variant that the flags, or the arguments, of these names ask for."""
    if scales not in SCALES:
        raise ArgumentError(f"scales must be {' or '.join(SCALES)}, not {scales!r}")
    asked = [str(terms)] if any(terms := Terms(bool(bias), scales == "row")) else []
    for name, count in ("groups", groups), ("experts", experts):
        if count is not None:
            if not Grouping.of(f"{name}{count}"):
                raise ArgumentError(f"{name} must be from 1 to {MAX_GROUPS}, not {count!r}")
            asked.append(f"{name}{count}")
    if len(asked) > 1:
        raise ArgumentError("groups and experts go neither together nor with bias or scales")
    return "".join(asked)


def _among(name: str, value: str, allowed: tuple[str, ...], context: str = "") -> None:
    if value not in allowed:
        choices = " or ".join(filter(None, allowed))
        raise ArgumentError(f"{name} must be {choices}{context}, not {value!r}")


def checked_form(dtype: Any, out_dtype: str = "", variant: str = "") -> tuple[str, str, str]:
    """A Shape's last three fields. What the operation, and not the shape, decides is empty."""
    dtype, out_dtype, variant = dtype_name(dtype), dtype_name(out_dtype), variant.lower()
    if grouping := Grouping.of(variant):
        if grouping.groups > MAX_GROUPS:
            raise ArgumentError(f"{grouping.groups} groups are over the limit of {MAX_GROUPS}")
        allowed = GATHER_DTYPES if grouping.is_routed else GATHER_DTYPES[1:]
        _among("dtype", dtype, allowed, f" for {variant}")
        out_dtype = out_dtype if dtype == "int8" else ""
    else:
        _among("dtype", dtype, GEMM_DTYPES, " for a dense GEMM")
        if dtype == "int8":
            if variant and variant == str(Terms.of(variant)):
                raise ArgumentError("bias and scales need a float dtype; int8 rows serve any")
            return dtype, "", ""
        if Terms.of(variant).row_scales and dtype != FP8:
            raise ArgumentError(f"scales for each row need the dtype fp8, not {dtype}")
        terms = [Terms(bias, rows) for rows in (False, dtype == FP8) for bias in (False, True)]
        _among("variant", variant, tuple(map(str, dict.fromkeys(terms))), f" or empty for {dtype}")
    _among("the output's dtype", out_dtype, ("", *out_dtypes(dtype)), f" for {dtype}")
    return dtype, out_dtype, variant
