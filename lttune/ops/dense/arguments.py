"""From the arguments of gemm and gemm_dequant to their calls."""

from lttune.core.call import TERMS, Call
from lttune.core.dtypes import FP8, GEMM_DTYPES, out_dtypes
from lttune.errors import ArgumentError
from lttune.ops.arguments import Arguments, Array, check_int8_sums


def _call(given: Arguments, x: Array, out_dtype: str, constant_weights: bool = False) -> Call:
    w, is_int8 = given.matrix("w", (x.dtype,)), x.dtype == "int8"
    (m, k), n = x.shape, w.shape[0]
    if w.shape[1] != k:
        raise ArgumentError(f"w must be [N, K] with x's K = {k}, not {list(w.shape)}")
    if is_int8:
        check_int8_sums(k)
    terms = given.terms(m, n, out_dtype, for_cublaslt=not is_int8)
    strides = x.strides[0], w.strides[0], given.out_stride(out_dtype, (m, n))
    alignments = x.alignment_bytes, w.alignment_bytes, given.alignments_bytes.out
    return Call(m, k, n, *strides, x.dtype, out_dtype, terms, constant_weights, *alignments)


def dequant_call(given: Arguments, constant_weights: bool) -> Call:
    x = given.matrix("x", ("int8",))
    if not given.has("w_scale"):
        raise ArgumentError(f"w_scale must be a {given.kind.name} array like x, not None")
    return _call(given, x, given.out_dtype(), constant_weights)


def gemm_call(given: Arguments, _: None) -> Call:
    x = given.matrix("x", GEMM_DTYPES)
    if x.dtype == "int8":
        if any(map(given.has, TERMS)):
            raise ArgumentError("for int8 with w_scale, x_scale or bias, call gemm_dequant")
        return _call(given, x, given.out_dtype(("int32",)))
    if x.dtype != FP8 and (given.has("w_scale") or given.has("x_scale")):
        raise ArgumentError(f"w_scale and x_scale are for {FP8}, but x is {x.dtype}")
    return _call(given, x, given.out_dtype(out_dtypes(x.dtype)))
