"""Checking the arguments of gather_gemm_scatter."""

from typing import NamedTuple

from lttune.core.call import TERMS, Call
from lttune.core.dtypes import GATHER_DTYPES, ITEM_BYTES
from lttune.core.grouped_call import Choices, GroupedCall, Schedule
from lttune.core.variant import MAX_GROUPS
from lttune.errors import ArgumentError
from lttune.ops.arguments import Arguments, Array, as_rows, channels_of, check_int8_sums

# The routing kernel counts places, padded to whole tiles, in int32.
_MAX_SLOTS = 2**30


class Rules(NamedTuple):
    """All that a call needs of a Rulebook."""

    schedule: Schedule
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


def choices_of(given: Arguments, name: str, groups: int) -> Choices:
    experts = given.array(name, ("int32", "int64"))
    if len(experts.shape) != 2:
        raise ArgumentError(f"{name} must be [tokens, top_k] experts, not {list(experts.shape)}")
    (tokens, top_k), (token_stride, choice_stride) = experts.shape, experts.strides
    if (slots := tokens * top_k) > _MAX_SLOTS:
        raise ArgumentError(f"{name} has over {_MAX_SLOTS} experts, which is the limit")
    return Choices(slots, top_k, token_stride, choice_stride, ITEM_BYTES[experts.dtype], groups)


def _routing(given: Arguments, x: Array, groups: int, sorted_groups: int | None) -> Choices:
    if not isinstance(given.layouts.rules, tuple):
        kinds = f"a Rulebook, a Routing or a {given.kind.name} array of experts"
        raise ArgumentError(f"rules must be {kinds}")
    if sorted_groups not in (None, groups):
        raise ArgumentError(f"w must have the routing's {sorted_groups} groups, not {groups}")
    choices, tokens = choices_of(given, "rules", groups), given.layouts.rules[0][0]
    if x.shape[0] not in (tokens, choices.slots):
        rows = f"{tokens} or {choices.slots} rows"
        raise ArgumentError(f"x must have {rows} for rules, not {x.shape[0]}")
    return choices


def _check_rulebook(given: Arguments, x: Array, w: Array, book: Rules) -> None:
    if x.dtype == "int8":
        raise ArgumentError("int8 needs an array of experts as rules; a Rulebook takes floats")
    if book.device != given.device:
        raise ArgumentError(f"rules is on GPU {book.device}, but x is on GPU {given.device}")
    if x.shape[0] != book.in_rows:
        raise ArgumentError(f"x must have the rulebook's {book.in_rows} rows, not {x.shape[0]}")
    if w.shape[0] != book.groups:
        raise ArgumentError(f"w must have the rulebook's {book.groups} groups, not {w.shape[0]}")


def gather_call(given: Arguments, known: Rules | int | None, gate: str) -> GroupedCall:
    """`known` is a Rulebook's, or a Routing's count of groups."""
    x = given.matrix("x", GATHER_DTYPES)
    w, (m, k) = _weights(given, x), x.shape
    groups = w.shape[0]
    rules: Schedule | Choices
    if isinstance(known, Rules):
        _check_rulebook(given, x, w, known)
        rules, pairs, out_rows = known.schedule, known.pairs, known.out_rows
    else:
        rules = _routing(given, x, groups, known)
        pairs = out_rows = rules.slots
    if x.dtype == "int8":
        check_int8_sums(k)
        given.array("w_scale", ("float32",))
        n, out_dtype = w.shape[1], given.out_dtype()
    elif gate or any(map(given.has, TERMS)):
        raise ArgumentError(f"gate, w_scale, x_scale and bias are for int8, but x is {x.dtype}")
    else:
        n, out_dtype = w.shape[2], given.out_dtype((x.dtype,))
    out_stride = given.out_stride(out_dtype, (out_rows, channels_of(n, gate)))
    strides = x.strides[0], w.strides[1] * (w.shape[1] > 1), out_stride
    terms = given.terms(m, n, out_dtype, groups=groups)
    alignments = x.alignment_bytes, w.alignment_bytes, given.alignments_bytes.out
    first = Call(m, k, n, *strides, x.dtype, out_dtype, terms, False, *alignments, gate)
    group_stride, is_sorted = w.strides[0] * (groups > 1), given.has("sorted_rules")
    return GroupedCall(first, groups, pairs, out_rows, group_stride, rules, is_sorted)
