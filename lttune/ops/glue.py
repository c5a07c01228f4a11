"""Checking the arguments of the small kernels between the GEMMs. They have one plan each."""

import math
from typing import Any

from lttune.core.dtypes import DEQUANT_DTYPES, FP8, dtype_name
from lttune.core.scheme import Scheme, padded_length
from lttune.cuda import driver
from lttune.errors import ArgumentError
from lttune.kernels.quantize import Norm, QuantizeCall
from lttune.kernels.sum_choices import SumCall
from lttune.ops.arguments import Arguments, Array


def quantize_call(
    given: Arguments,
    pad: bool,
    per_tensor: bool,
    asymmetric: bool,
    rotation: int,
    dtype: Any,
    norm: Norm | None,
    constant_weights: bool = False,
) -> QuantizeCall:
    """`given` has x; if they are static, x_scale and x_zero_point; and a norm's operands."""
    x, is_static = given.matrix("x", DEQUANT_DTYPES), given.has("x_scale")
    if given.has("x_zero_point") != (is_static and asymmetric):
        raise ArgumentError("x_zero_point must be given with x_scale if asymmetric, and only then")
    (m, k), dtype = x.shape, dtype_name(dtype)
    scheme = Scheme(is_static, per_tensor and not is_static, asymmetric, rotation, dtype == FP8)
    _check_values_dtype(given, dtype, scheme)
    terms = given.terms(m, 0, "", names=("x_scale", "x_zero_point")) if is_static else ()
    layout = x.strides[0], x.alignment_bytes, padded_length(k) if pad else k
    call = QuantizeCall(m, k, x.dtype, *layout, scheme, terms, constant_weights)
    return call if norm is None else _with_norm(given, x, call, norm)


def _check_values_dtype(given: Arguments, dtype: str, scheme: Scheme) -> None:
    if dtype not in ("int8", FP8):
        raise ArgumentError(f"dtype must be int8 or {FP8}, not {dtype}")
    if dtype == FP8 and scheme.asymmetric:
        raise ArgumentError(f"{FP8} has no zero points")
    if dtype == FP8 and (arch := driver.get_gpu(given.device).arch) < driver.FIRST_ARCH_WITH_FP8:
        raise ArgumentError(f"{FP8} needs sm_{driver.FIRST_ARCH_WITH_FP8} or later, not sm_{arch}")


def _norm_rows(given: Arguments, name: str, x: Array, norm: Norm) -> Array:
    """As [samples, K]. A lone row has the stride 0, so that it serves every sample."""
    array, k = given.array(name, (x.dtype,)), x.shape[1]
    has_form = array.shape[-1:] == (k,) and (norm.centers or len(array.shape) == 1)
    if not has_form or (k > 1 and array.strides[-1] != 1):
        raise ArgumentError(f"{name} must be {k} adjacent values, as a row of x is")
    samples = max(1, math.prod(array.shape[:-1]))
    return array._replace(shape=(samples, k), strides=(array.strides[0] * (samples > 1), 1))


def _with_norm(given: Arguments, x: Array, call: QuantizeCall, norm: Norm) -> QuantizeCall:
    if call.scheme.static or call.scheme.per_tensor:
        raise ArgumentError("a norm needs a dynamic scale for each token")
    if not 0 <= norm.eps <= 1:
        raise ArgumentError(f"eps must be from 0 to 1, not {norm.eps}")
    weight = _norm_rows(given, "norm_weight", x, norm)
    bias = _norm_rows(given, "norm_bias", x, norm) if given.has("norm_bias") else None
    arrays = [weight, bias] if bias else [weight]
    samples = max(rows.shape[0] for rows in arrays)
    norm = norm._replace(
        samples=samples,
        weight_stride=weight.strides[0],
        bias_stride=bias.strides[0] if bias else None,
    )
    call = call._replace(
        norm=norm, alignment_bytes=min(each.alignment_bytes for each in (x, *arrays))
    )
    if not given.has("residual"):
        return call
    if (residual := given.matrix("residual", (x.dtype,))).shape != x.shape:
        raise ArgumentError(f"residual must be {list(x.shape)}, not {list(residual.shape)}")
    alignment_bytes = math.gcd(call.alignment_bytes, residual.alignment_bytes)
    return call._replace(residual_stride=residual.strides[0], alignment_bytes=alignment_bytes)


def sum_call(given: Arguments) -> SumCall:
    x, weights = given.matrix("x", DEQUANT_DTYPES), given.array("weights", DEQUANT_DTYPES)
    if len(weights.shape) != 2 or math.prod(weights.shape) != x.shape[0]:
        wanted = f"[tokens, top_k], one for each of x's {x.shape[0]} rows"
        raise ArgumentError(f"weights must be {wanted}, not {list(weights.shape)}")
    (tokens, top_k), (token_stride, choice_stride) = weights.shape, weights.strides
    rows = x.shape[1], x.dtype, x.strides[0], x.alignment_bytes
    return SumCall(tokens, top_k, *rows, weights.dtype, token_stride, choice_stride)
