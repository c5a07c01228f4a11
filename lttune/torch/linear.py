"""The int8 linear function, and the operator that stands for it in a traced program."""

from typing import Any

import torch
from torch import Tensor

from lttune.core.scheme import Scheme, padded_length
from lttune.runtime import caches
from lttune.runtime.calls import gemm_dequant, quantize
from lttune.torch import plain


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
) -> Tensor:
    """Quantise x [..., K], multiply it by the int8 weight [N, K], and return x's dtype.

    `scale` is float32 [N]; so is `bias`, or of x's dtype. `cache` names a file, or is empty.
    One float32 `input_scale` makes the activations static. `w_sums`, the int32 sums of the
    weight's rows, makes them asymmetric; static ones then have one int32 `input_zero_point`.
    With `rotate`, the weight must have been quantised from `plain.rotated` floats.
    """
    terms = weight, scale, bias, cache, input_scale, input_zero_point, w_sums, per_tensor, rotate
    return _op(x.detach(), *terms) if torch.compiler.is_compiling() else _linear(x, *terms)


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
) -> Tensor:
    if x.is_cpu and weight.is_cpu:
        scheme = Scheme(input_scale is not None, per_tensor, w_sums is not None, rotate)
        quantized = plain.quantize(x.detach(), scheme, input_scale, input_zero_point)
        return plain.gemm_dequant(quantized, weight, scale, bias).to(x.dtype)
    rows = x.reshape(-1, x.shape[-1]) if x.dim() != 2 else x
    values, x_scale = quantize(rows if rows.stride(1) == 1 else rows.contiguous())
    y = gemm_dequant(
        values,
        weight,
        scale,
        x_scale=x_scale,
        bias=bias,
        out_dtype=x.dtype,
        constant_weights=True,
        cache=caches.load_once(cache) if cache else None,
    )
    return y.view(*x.shape[:-1], len(weight)) if x.dim() != 2 else y


def _fake_linear(x: Tensor, weight: Tensor, *_: Any) -> Tensor:
    return x.new_empty(*x.shape[:-1], weight.shape[0])


_op = torch.library.custom_op("lttune::int8_linear", _linear, mutates_args=())
_op.register_fake(_fake_linear)
