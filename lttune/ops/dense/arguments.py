"""From the arguments of gemm and gemm_dequant to their calls.

`arrays` are x, w, out, w_scale, x_scale and bias.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from lttune.core.forms import GEMM_DTYPES, Terms, out_dtypes
from lttune.core.problem import FP8
from lttune.cuda.arrays import ArrayKind
from lttune.cuda.lt.algorithms import Types
from lttune.cuda.lt.matmul import Geometry
from lttune.errors import ArgumentError
from lttune.kernels.call import Call, Epilogue
from lttune.ops.arguments import Alignments, Checker, Described

_TERM_ALIGNMENT_BYTES = 16  # What cuBLASLt asks of scales and a bias.


class _Arguments(Checker):
    def __init__(
        self,
        kind: ArrayKind,
        aligned: Alignments,
        arrays: Sequence[Described],
        dtypes: tuple[str, ...],
    ) -> None:
        super().__init__(kind, arrays[0])
        self._aligned, self._out = aligned, arrays[2]
        self.w_scale, self.x_scale, self.bias = arrays[3:]
        self.x = self.matrix("x", arrays[0], dtypes)
        self._w = self.matrix("w", arrays[1], (self.x.dtype,))
        (self.m, self.k), self.n = self.x.shape, self._w.shape[0]
        if self._w.shape[1] != self.k:
            raise ArgumentError(
                f"w must be [N, K] with x's K = {self.k}, not {list(self._w.shape)}"
            )
        self.starts_whole("x and w", aligned.inputs, self.x.dtype)
        if self.x.dtype == "int8":
            self.int8_sums(self.k)

    def epilogue(self, bias_dtypes: Sequence[str]) -> Epilogue:
        w_stride, w_value = self.scale("w_scale", self.w_scale, self.n)
        x_stride, x_value = self.scale("x_scale", self.x_scale, self.m)
        bias_stride, bias_dtype = 0, "float32"
        if self.bias is not None:
            dtypes = tuple(dict.fromkeys(bias_dtypes))
            bias_stride, bias_dtype = self.vector("bias", self.bias, self.n, dtypes)
        return Epilogue(w_stride, x_stride, bias_stride, w_value, x_value, bias_dtype)

    def geometry(self, out_dtype: str) -> Geometry:
        aligned = self._aligned
        y_stride = self.output_stride(self._out, out_dtype, (self.m, self.n), aligned.output)
        strides = self.x.strides[0], self._w.strides[0], y_stride
        return Geometry(self.m, self.k, self.n, *strides, aligned.inputs, aligned.output)


def dequant_call(
    kind: ArrayKind, out_dtype: Any, constant_weights: bool, aligned: Alignments, *arrays: Described
) -> Call:
    given = _Arguments(kind, aligned, arrays, ("int8",))
    out_dtype = given.out_dtype(out_dtype, arrays[2])
    if given.w_scale is None:
        raise ArgumentError(f"w_scale must be a {kind.name} array like x, not None")
    epilogue = given.epilogue(("float32", out_dtype))
    return Call(given.geometry(out_dtype), out_dtype, epilogue, constant_weights)


def _float_call(given: _Arguments, out_dtype: str, terms_are_aligned: bool) -> Call:
    epilogue = given.epilogue((out_dtype,))
    terms = Terms(given.bias is not None, bool(epilogue.w_scale_stride or epilogue.x_scale_stride))

    def is_dense(term: Described, stride: int, count: int) -> bool:
        return isinstance(term, tuple) and (stride == 1 or count == 1)

    scales = (
        (given.w_scale, epilogue.w_scale_stride, given.n),
        (given.x_scale, epilogue.x_scale_stride, given.m),
    )
    dense = [
        terms_are_aligned,
        not terms.bias or is_dense(given.bias, epilogue.bias_stride, given.n),
        *(is_dense(*s) if terms.row_scales else not isinstance(s[0], bytes) for s in scales),
    ]
    types = Types(given.x.dtype, out_dtype)
    geometry = replace(given.geometry(out_dtype), types=types, terms=terms)
    return Call(geometry, out_dtype, replace(epilogue, is_dense=all(dense)))


def gemm_call(
    kind: ArrayKind, out_dtype: Any, _: None, aligned: Alignments, *arrays: Described
) -> Call:
    given = _Arguments(kind, aligned, arrays, GEMM_DTYPES)
    dtype, has_scale = given.x.dtype, given.w_scale is not None or given.x_scale is not None
    if dtype == "int8":
        if has_scale or given.bias is not None:
            raise ArgumentError("for int8 with w_scale, x_scale or bias, call gemm_dequant")
        return Call(given.geometry(given.out_dtype(out_dtype, arrays[2], ("int32",))), "int32")
    if has_scale and dtype != FP8:
        raise ArgumentError(f"w_scale and x_scale are for {FP8}, but x is {dtype}")
    out_dtype = given.out_dtype(out_dtype, arrays[2], out_dtypes(dtype))
    return _float_call(given, out_dtype, aligned.terms >= _TERM_ALIGNMENT_BYTES)
