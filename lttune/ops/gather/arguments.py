"""Checking the arguments of gather_gemm_scatter."""

from typing import NamedTuple

from lttune.core.call import TERMS, Call
from lttune.core.dtypes import GATHER_DTYPES, ITEM_BYTES
from lttune.core.variant import MAX_GROUPS
from lttune.errors import ArgumentError
from lttune.ops.arguments import Arguments, Array, as_rows, check_int8_sums
from lttune.ops.gather.plans import GatherCall, Routing
from lttune.ops.gather.table import Table

# The routing kernel counts places, padded to whole tiles, in int32.
_MAX_SLOTS = 2**30


class Rules(NamedTuple):
    """All that a call needs of a Rulebook."""

    table: Table
    groups: int
    pairs: int
    in_rows: int
    out_rows: int
    device: int


def _weights(given: Arguments, x: Array) -> Array:
    w = given.array("w", (x.dtype,))
    k_axis, layout = (2, "[groups, N, K]") if x.dtype == "int8" else (1, "[groups, K, N]")
    if len(w.shape) != 3 or w.shape[k_axis] != x.shape[1]:
        raise ArgumentError(f"w must be {layout} with x's K = {x.shape[1]}, not {list(w.shape)}")
    if not 1 <= w.shape[0] <= MAX_GROUPS:
        raise ArgumentError(f"w must have 1 to {MAX_GROUPS} groups, not {w.shape[0]}")
    as_rows(w._replace(shape=w.shape[1:], strides=w.strides[1:]))
    return w


def _routing(given: Arguments, x: Array) -> tuple[Routing, int]:
    """Also returns the count of slots."""
    if not isinstance(given.layouts.rules, tuple):
        raise ArgumentError(f"rules must be a Rulebook, or a {given.kind.name} array of experts")
    experts = given.array("rules", ("int32", "int64"))
    if len(experts.shape) != 2:
        raise ArgumentError(f"rules must be [tokens, top_k] experts, not {list(experts.shape)}")
    tokens, top_k = experts.shape
    if (slots := tokens * top_k) > _MAX_SLOTS:
        raise ArgumentError(f"rules has over {_MAX_SLOTS} experts, which is the limit")
    if x.shape[0] not in (tokens, slots):
        raise ArgumentError(f"x must have {tokens} or {slots} rows for rules, not {x.shape[0]}")
    return Routing(top_k, experts.strides[0], experts.strides[1], ITEM_BYTES[experts.dtype]), slots


def _check_rulebook(given: Arguments, x: Array, w: Array, book: Rules) -> None:
    if x.dtype == "int8":
        raise ArgumentError("int8 needs an array of experts as rules; a Rulebook takes floats")
    if book.device != given.device:
        raise ArgumentError(f"rules is on GPU {book.device}, but x is on GPU {given.device}")
    if x.shape[0] != book.in_rows:
        raise ArgumentError(f"x must have the rulebook's {book.in_rows} rows, not {x.shape[0]}")
    if w.shape[0] != book.groups:
        raise ArgumentError(f"w must have the rulebook's {book.groups} groups, not {w.shape[0]}")


def gather_call(given: Arguments, book: Rules | None) -> GatherCall:
    x = given.matrix("x", GATHER_DTYPES)
    w, (m, k) = _weights(given, x), x.shape
    rules: Table | Routing
    if book:
        _check_rulebook(given, x, w, book)
        rules, pairs, out_rows = book.table, book.pairs, book.out_rows
    else:
        rules, pairs = _routing(given, x)
        out_rows = pairs
    if x.dtype == "int8":
        check_int8_sums(k)
        given.array("w_scale", ("float32",))
        n, out_dtype = w.shape[1], given.out_dtype()
    elif any(map(given.has, TERMS)):
        raise ArgumentError(f"w_scale, x_scale and bias are for int8, but x is {x.dtype}")
    else:
        n, out_dtype = w.shape[2], given.out_dtype((x.dtype,))
    groups, out_stride = w.shape[0], given.out_stride(out_dtype, (out_rows, n))
    strides = x.strides[0], w.strides[1] * (w.shape[1] > 1), out_stride
    terms = given.terms(m, n, out_dtype, groups=groups)
    alignments = x.alignment_bytes, w.alignment_bytes, given.alignments_bytes.out
    first = Call(m, k, n, *strides, x.dtype, out_dtype, terms, False, *alignments)
    return GatherCall(first, groups, pairs, out_rows, w.strides[0] * (groups > 1), rules)
