"""The int8 linear function, and the operator that stands for it in a traced program."""

from typing import Any

import torch
from torch import Tensor

from lttune.core.scheme import Scheme, padded_length
from lttune.cuda.arrays import kind_of
from lttune.runtime import quantizing
from lttune.torch import plain

_KIND = kind_of(Tensor)
_is_compiling, _is_tracing = torch.compiler.is_compiling, torch._C._is_tracing
_has_override = torch.overrides.has_torch_function_unary
_count_dispatch_modes = torch._C._len_torch_dispatch_stack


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
    given = x, weight, scale, bias, cache, input_scale, input_zero_point, w_sums, per_tensor, rotate
    # The dispatcher would cost more than the launches, so only a tracer is shown the operator.
    if _is_compiling() or _has_override(x) or _count_dispatch_modes() or _is_tracing():
        return _op(x.detach(), *given[1:])
    return quantizing.linear(_KIND, given) if x.is_cuda else _linear(*given)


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
    given = x, weight, scale, bias, cache, input_scale, input_zero_point, w_sums, per_tensor, rotate
    return quantizing.linear(_KIND, given)


def _fake_linear(x: Tensor, weight: Tensor, *_: Any) -> Tensor:
    return x.new_empty(*x.shape[:-1], weight.shape[0])


# torch.library.custom_op would add three layers of Python to each call of a compiled model.
_library = torch.library.Library("lttune", "FRAGMENT")
_library.define("int8_linear" + torch.library.infer_schema(_linear, mutates_args=()))
_library.impl("int8_linear", _linear, "CompositeExplicitAutograd")
torch.library.register_fake("lttune::int8_linear", _fake_linear, lib=_library)
_op = torch.ops.lttune.int8_linear.default
