"""The int8 linear function, and the operator that stands for it in a traced program."""

import inspect
from typing import Any

from torch import Tensor

from lttune.core.scheme import Scheme, padded_length
from lttune.cuda.arrays import kind_of
from lttune.runtime.linear import linear
from lttune.torch import plain
from lttune.torch.operators import is_traced, operator

_KIND = kind_of(Tensor)


def padded(weight: Tensor) -> Tensor:
    """int8 [N, K] with rows that the kernels read fastest: a view of a wider copy, if K is odd."""
    n, k = weight.shape
    if padded_length(k) == k:
        return weight.contiguous()
    return weight.new_zeros(n, padded_length(k))[:, :k].copy_(weight)


def int8_linear(
    x: Tensor,
    weight: Tensor,
    scale: Tensor,
    bias: Tensor | None,
    cache: str,
    input_scale: Tensor | None = None,
    input_zero_point: Tensor | None = None,
    w_sums: Tensor | None = None,
    per_tensor: bool = False,
    rotate: bool = False,
    gate: str = "",
    norm_weight: Tensor | None = None,
    norm_eps: float = 0.0,
) -> Tensor:
    """Quantise x [..., K], multiply it by the int8 weight [N, K], and return x's dtype.

    `scale` is float32 [N]; so is `bias`, or of x's dtype. `cache` names a file, or is empty.
    One float32 `input_scale` makes the activations static. `w_sums`, the int32 sums of the
    weight's rows, makes them asymmetric; static ones then have one int32 `input_zero_point`.
    With `rotate`, the weight must have been quantised from `plain.rotated` floats.
    A float8_e4m3fn weight gets activations of that dtype.

    `gate` is that of `gemm_dequant`, and the norm that of `norm_quantize`.
    """
    tensors = x, weight, scale, bias, cache, input_scale, input_zero_point, w_sums
    if is_traced(x):
        norm = None if norm_weight is None else norm_weight.detach(), norm_eps
        return _op(x.detach(), *tensors[1:], per_tensor, rotate, gate, *norm)
    given = (*tensors, per_tensor, rotate, gate, norm_weight, norm_eps)
    return linear(_KIND, given) if x.is_cuda else _linear(*given)


def _linear(
    x: Tensor,
    weight: Tensor,
    scale: Tensor,
    bias: Tensor | None,
    cache: str,
    input_scale: Tensor | None = None,
    input_zero_point: Tensor | None = None,
    w_sums: Tensor | None = None,
    per_tensor: bool = False,
    rotate: bool = False,
    gate: str = "",
    norm_weight: Tensor | None = None,
    norm_eps: float = 0.0,
) -> Tensor:
    if not (x.is_cpu and weight.is_cpu):
        tensors = x, weight, scale, bias, cache, input_scale, input_zero_point, w_sums
        return linear(_KIND, (*tensors, per_tensor, rotate, gate, norm_weight, norm_eps))
    is_static, is_fp8 = input_scale is not None, weight.is_floating_point()
    scheme = Scheme(is_static, per_tensor, w_sums is not None, rotate, is_fp8)
    if norm_weight is None:
        quantized = plain.quantize(x.detach(), scheme, input_scale, input_zero_point)
    else:
        quantized = plain.norm_quantize(x.detach(), norm_weight.detach(), norm_eps, scheme)
    return plain.gated(plain.gemm_dequant(quantized, weight, scale, bias), gate).to(x.dtype)


def _fake_linear(*arguments: Any, **options: Any) -> Tensor:
    given = _SIGNATURE.bind(*arguments, **options).arguments
    x, rows = given["x"], given["weight"].shape[0]
    return x.new_empty(*x.shape[:-1], rows // 2 if given.get("gate") else rows)


_SIGNATURE = inspect.signature(_linear)
_op = operator("int8_linear", _linear, _fake_linear)
