"""From a call to what its kernels are built and launched with."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

from lttune.core.call import TERMS, Call, TermLayout, for_any_m
from lttune.core.dtypes import DTYPE_NUMBERS
from lttune.core.untracked import Untracked
from lttune.cuda.functions import Function
from lttune.cuda.nvrtc import Build

# The fields of the struct Gemm that a launch fills in: the first of its Operands.
GEMM_OPERANDS = ("x", "w", "out", *(f"{name}.data" for name in TERMS))
_TERM_NAMES = tuple(TERMS)
_SIZES = ("m", "k", "x_stride", "w_stride", "out_stride", "constant_weights")
_SUMS = {"int8": "int", "float64": "double"}


class Bound(Untracked):
    """A plan made ready for one call. Scratch memory is lent to each launch, never kept."""

    launch: Callable[[int, Any, int], None]  # Stream, operands and scratch.
    scratch_bytes: int = 0
    is_repeatable: bool = False  # It runs only Launchers, whose launches may be kept on a Tape.


def aligned(size_bytes: int) -> int:
    """Parts of scratch memory start on 256 bytes, as cuBLASLt's workspace must."""
    return size_bytes + -size_bytes % 256


def gemm_build(call: Call, source: str, **macros: int | str) -> Build:
    """A kernel that writes this call's output."""
    macros |= {f"has_{term.name}": 1 for term in call.terms if TERMS[term.name].is_optional_code}
    return Build.of(
        source,
        in_dtype=call.dtype,
        sum=_SUMS.get(call.dtype, "float"),
        out_dtype=call.out_dtype,
        gate=call.gate or "none",
        activation=call.activation or "none",
        whole_vectors=int(call.out_is_aligned),
        **macros,
    )


def tile_terms_bytes(call: Call, tile_m: int, tile_n: int) -> int:
    """The shared memory that holds the terms of one tile."""
    per_token, per_channel = _term_counts(call.terms)
    return 4 * (per_token * tile_m + per_channel * tile_n)


@lru_cache(maxsize=256)
def _term_counts(terms: tuple[TermLayout, ...]) -> tuple[int, int]:
    present = {term.name for term in terms}
    held = [
        t.is_per_token for name, t in TERMS.items() if name in present or not t.is_optional_code
    ]
    return held.count(True), held.count(False)


@lru_cache(maxsize=256)
def term_fields(names: tuple[str, ...], terms: tuple[TermLayout, ...]) -> dict[str, int]:
    """The fixed fields of a struct's Terms, which are `names`. `terms` are those present."""
    fields = {f"{name}.data": 0 for name in names if all(term.name != name for term in terms)}
    for term in ({name: TermLayout(name) for name in names} | {t.name: t for t in terms}).values():
        values = term._asdict() | {"dtype": DTYPE_NUMBERS[term.dtype]}
        for field in "stride", "group_stride", "is_number", "dtype":
            fields[f"{term.name}.{field}"] = values[field]
    return fields


def gemm_fields(call: Call) -> dict[str, int]:
    """The other fields of the struct Gemm."""
    return _layer_fields(call) | {"m": call.m}


@for_any_m
def _layer_fields(call: Call) -> dict[str, int]:
    sizes = {name: getattr(call, name) for name in _SIZES} | {"n": call.channels}
    return term_fields(_TERM_NAMES, call.terms) | sizes


def bind_gemm(function: Function, blocks: int, call: Call) -> Bound:
    """Bind a kernel whose argument is the struct Gemm."""
    return Bound(function.launcher(blocks, GEMM_OPERANDS, gemm_fields(call)))
