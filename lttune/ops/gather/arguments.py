"""Checking the arguments of gather_gemm_scatter."""

from typing import Any, NamedTuple

from lttune.core.forms import GATHER_DTYPES, MAX_GROUPS
from lttune.core.problem import ITEM_BYTES
from lttune.cuda.arrays import ArrayKind
from lttune.cuda.lt.algorithms import Types
from lttune.cuda.lt.matmul import Geometry
from lttune.errors import ArgumentError
from lttune.kernels.call import Call, Epilogue
from lttune.ops.arguments import Alignments, Array, Checker, Described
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


def _weights(check: Checker, x: Array, described: Described) -> Array:
    w = check.array("w", described, (x.dtype,))
    k_axis, layout = (2, "[groups, N, K]") if x.dtype == "int8" else (1, "[groups, K, N]")
    if len(w.shape) != 3 or w.shape[k_axis] != x.shape[1]:
        raise ArgumentError(f"w must be {layout} with x's K = {x.shape[1]}, not {list(w.shape)}")
    if not 1 <= w.shape[0] <= MAX_GROUPS:
        raise ArgumentError(f"w must have 1 to {MAX_GROUPS} groups, not {w.shape[0]}")
    check.rows(Array("w", w.shape[1:], w.strides[1:], w.dtype))
    return w


def _group_strides(
    check: Checker, name: str, described: Described, w: Array, dtypes: tuple[str, ...]
) -> tuple[int, int, str]:
    """The strides of a term along the groups and the channels, and its dtype."""
    term, (groups, n, _) = check.array(name, described, dtypes), w.shape
    if term.shape not in ((groups, n), (groups, 1)):
        found = list(term.shape)
        raise ArgumentError(f"{name} must be [{groups}, {n}] or [{groups}, 1], not {found}")
    return term.strides[0], term.strides[1] * (term.shape[1] > 1), term.dtype


def _epilogue(
    check: Checker, x: Array, w: Array, out_dtype: str, terms: tuple[Described, ...]
) -> tuple[Epilogue, int, int]:
    """Also returns the strides of w_scale and the bias along the groups."""
    w_scale, x_scale, bias = terms
    check.int8_sums(x.shape[1])
    w_group, w_stride, _ = _group_strides(check, "w_scale", w_scale, w, ("float32",))
    x_stride, x_value = check.scale("x_scale", x_scale, x.shape[0])
    bias_group, bias_stride, bias_dtype = 0, 0, "float32"
    if bias is not None:
        dtypes = tuple(dict.fromkeys(("float32", out_dtype)))
        bias_group, bias_stride, bias_dtype = _group_strides(check, "bias", bias, w, dtypes)
    return Epilogue(w_stride, x_stride, bias_stride, 1.0, x_value, bias_dtype), w_group, bias_group


def _routing(check: Checker, x: Array, described: Described) -> tuple[Routing, int]:
    """Also returns the count of slots."""
    if not isinstance(described, tuple):
        raise ArgumentError(f"rules must be a Rulebook, or a {check.kind.name} array of experts")
    experts = check.array("rules", described, ("int32", "int64"))
    if len(experts.shape) != 2:
        raise ArgumentError(f"rules must be [tokens, top_k] experts, not {list(experts.shape)}")
    tokens, top_k = experts.shape
    if (slots := tokens * top_k) > _MAX_SLOTS:
        raise ArgumentError(f"rules has over {_MAX_SLOTS} experts, which is the limit")
    if x.shape[0] not in (tokens, slots):
        raise ArgumentError(f"x must have {tokens} or {slots} rows for rules, not {x.shape[0]}")
    return Routing(top_k, experts.strides[0], experts.strides[1], ITEM_BYTES[experts.dtype]), slots


def _check_rulebook(check: Checker, x: Array, w: Array, book: Rules) -> None:
    if x.dtype == "int8":
        raise ArgumentError("int8 needs an array of experts as rules; a Rulebook takes floats")
    if book.device != check.device:
        raise ArgumentError(f"rules is on GPU {book.device}, but x is on GPU {check.device}")
    if x.shape[0] != book.in_rows:
        raise ArgumentError(f"x must have the rulebook's {book.in_rows} rows, not {x.shape[0]}")
    if w.shape[0] != book.groups:
        raise ArgumentError(f"w must have the rulebook's {book.groups} groups, not {w.shape[0]}")


def gather_call(
    kind: ArrayKind, out_dtype: Any, book: Rules | None, aligned: Alignments, *arrays: Described
) -> GatherCall:
    """`arrays` are x, w, out, w_scale, x_scale, bias and, without a rulebook, the experts."""
    check, out, terms = Checker(kind, arrays[0]), arrays[2], arrays[3:6]
    x = check.matrix("x", arrays[0], GATHER_DTYPES)
    w = _weights(check, x, arrays[1])
    check.starts_whole("x and w", aligned.inputs, x.dtype)
    rules: Table | Routing
    if book:
        _check_rulebook(check, x, w, book)
        rules, pairs, out_rows = book.table, book.pairs, book.out_rows
    else:
        rules, pairs = _routing(check, x, arrays[6])
        out_rows = pairs
    if x.dtype == "int8":
        n, out_dtype = w.shape[1], check.out_dtype(out_dtype, out)
        epilogue, w_scale_stride, bias_stride = _epilogue(check, x, w, out_dtype, terms)
    else:
        if any(term is not None for term in terms):
            raise ArgumentError(f"w_scale, x_scale and bias are for int8, but x is {x.dtype}")
        n, out_dtype = w.shape[2], check.out_dtype(out_dtype, out, (x.dtype,))
        epilogue, w_scale_stride, bias_stride = Epilogue(), 0, 0
    y_stride = check.output_stride(out, out_dtype, (out_rows, n), aligned.output)
    strides = x.strides[0], w.strides[1] * (w.shape[1] > 1), y_stride
    types = Types(x.dtype, out_dtype)
    geometry = Geometry(x.shape[0], x.shape[1], n, *strides, aligned.inputs, aligned.output, types)
    group_strides = w.strides[0] * (w.shape[0] > 1), w_scale_stride, bias_stride
    first = Call(geometry, out_dtype, epilogue)
    return GatherCall(first, w.shape[0], pairs, out_rows, group_strides, rules)
