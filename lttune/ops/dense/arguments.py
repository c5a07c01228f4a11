"""From the arguments of gemm and gemm_dequant to their calls."""

from collections.abc import Sequence

from lttune.core.call import TERMS, Call, TermLayout
from lttune.core.dtypes import FP8, GEMM_DTYPES, out_dtypes
from lttune.errors import ArgumentError
from lttune.ops.arguments import Arguments, Array, channels_of, check_int8_sums


def dense_call(
    given: Arguments,
    x: Array,
    out_dtype: str,
    constant_weights: bool,
    gate: str = "",
    own_terms: Sequence[TermLayout] = (),
) -> Call:
    """`own_terms` are made on the way, and take the place of the caller's."""
    w, is_int8 = given.matrix("w", (x.dtype,)), x.dtype == "int8"
    (m, k), n = x.shape, w.shape[0]
    if w.shape[1] != k:
        raise ArgumentError(f"w must be [N, K] with x's K = {k}, not {list(w.shape)}")
    if is_int8:
        check_int8_sums(k, given.has("w_sums"))
    names = [name for name in TERMS if all(name != term.name for term in own_terms)]
    # A layer may hold its bias in float32, whatever the dtype of its input.
    is_strict = not is_int8 and not own_terms
    terms = (*given.terms(m, n, out_dtype, names=names, for_cublaslt=is_strict), *own_terms)
    strides = x.strides[0], w.strides[0], given.out_stride(out_dtype, (m, channels_of(n, gate)))
    alignments = x.alignment_bytes, w.alignment_bytes, given.alignments_bytes.out
    return Call(m, k, n, *strides, x.dtype, out_dtype, terms, constant_weights, *alignments, gate)


def dequant_call(given: Arguments, constant_weights: bool, gate: str) -> Call:
    x = given.matrix("x", ("int8",))
    if not given.has("w_scale"):
        raise ArgumentError(f"w_scale must be a {given.kind.name} array like x, not None")
    if given.has("x_zero_point") != given.has("w_sums"):
        raise ArgumentError("x_zero_point and w_sums, the int32 sums of w's rows, go together")
    return dense_call(given, x, given.out_dtype(), constant_weights, gate)


def gemm_call(given: Arguments, constant_weights: bool) -> Call:
    x = given.matrix("x", GEMM_DTYPES)
    if x.dtype == "int8":
        if any(map(given.has, TERMS)):
            raise ArgumentError("for int8 with w_scale, x_scale or bias, call gemm_dequant")
        return dense_call(given, x, given.out_dtype(("int32",)), constant_weights)
    if x.dtype != FP8 and (given.has("w_scale") or given.has("x_scale")):
        raise ArgumentError(f"w_scale and x_scale are for {FP8}, but x is {x.dtype}")
    return dense_call(given, x, given.out_dtype(out_dtypes(x.dtype)), constant_weights)
