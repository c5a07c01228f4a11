"""What a problem has besides its sizes and dtypes, and which of these go together."""

import re
from functools import lru_cache
from typing import Any, NamedTuple

from lttune.core.dtypes import FP8, GATHER_DTYPES, GEMM_DTYPES, dtype_name, out_dtypes
from lttune.errors import ArgumentError

SCALES = ("tensor", "row")
# The routing kernel counts each expert's rows in shared memory.
MAX_GROUPS = 4096


class Variant(NamedTuple):
    """Files, and so problems, hold it as text: the fields that are set, as in `row_scales_bias`."""

    constant_weights: bool = False  # int8 and fp8: no earlier kernel on the stream writes w.
    row_scales: bool = False  # fp8: a scale for each row, and not one for each tensor.
    bias: bool = False  # A float gemm adds one.
    groups: int = 0  # gather_gemm_scatter, by a rulebook.
    experts: int = 0  # gather_gemm_scatter, by each token's choices.

    @staticmethod
    @lru_cache(maxsize=1024)
    def of(text: str) -> "Variant":
        """Other text, such as the digest of a user's kernel, sets no field."""
        found = re.findall(rf"({'|'.join(Variant._fields)})([1-9][0-9]{{0,8}})?", text)
        fields: dict[str, Any] = {name: int(count or 1) for name, count in found}
        variant = Variant(**fields)
        return variant if str(variant) == text else Variant()

    @property
    def group_count(self) -> int:
        return self.groups or self.experts

    def __str__(self) -> str:
        return "_".join(
            name if self._field_defaults[name] is False else f"{name}{value}"
            for name, value in zip(self._fields, self, strict=True)
            if value
        )


def asked_variant(bias: bool, scales: str, groups: int | None, experts: int | None) -> str:
    """The variant that the flags, or the arguments, of these names ask for."""
    if scales not in SCALES:
        raise ArgumentError(f"scales must be {' or '.join(SCALES)}, not {scales!r}")
    for name, count in ("groups", groups), ("experts", experts):
        if count is not None and not Variant.of(f"{name}{count}").group_count:
            raise ArgumentError(f"{name} must be from 1 to {MAX_GROUPS}, not {count!r}")
    variant = Variant(False, scales == "row", bool(bias), groups or 0, experts or 0)
    if variant.group_count and sum(map(bool, variant)) > 1:
        raise ArgumentError("groups and experts go neither together nor with bias or scales")
    return str(variant)


def _among(name: str, value: str, allowed: tuple[str, ...], context: str = "") -> None:
    if value not in allowed:
        choices = " or ".join(filter(None, allowed))
        raise ArgumentError(f"{name} must be {choices}{context}, not {value!r}")


def checked_form(dtype: Any, out_dtype: str = "", variant: str = "") -> tuple[str, str, str]:
    """A Shape's last three fields. What the operation, and not the shape, decides is empty."""
    dtype, out_dtype, variant = dtype_name(dtype), dtype_name(out_dtype), variant.lower()
    has = Variant.of(variant)
    if has.group_count and sum(map(bool, has)) == 1:
        if has.group_count > MAX_GROUPS:
            raise ArgumentError(f"{has.group_count} groups are over the limit of {MAX_GROUPS}")
        allowed = GATHER_DTYPES if has.experts else GATHER_DTYPES[1:]
        _among("dtype", dtype, allowed, f" for {variant}")
        out_dtype = out_dtype if dtype == "int8" else ""
    else:
        _among("dtype", dtype, GEMM_DTYPES, " for a dense GEMM")
        if dtype == "int8":
            if has.bias or has.row_scales:
                raise ArgumentError("bias and scales need a float dtype; int8 rows serve any")
            return dtype, "", ""
        if has.row_scales and dtype != FP8:
            raise ArgumentError(f"scales for each row need the dtype fp8, not {dtype}")
        if has.constant_weights and dtype == FP8:
            variant = str(has._replace(constant_weights=False))
        known = [
            Variant(row_scales=r, bias=b) for r in (False, dtype == FP8) for b in (False, True)
        ]
        _among("variant", variant, tuple(map(str, dict.fromkeys(known))), f" or empty for {dtype}")
    _among("the output's dtype", out_dtype, ("", *out_dtypes(dtype)), f" for {dtype}")
    return dtype, out_dtype, variant
