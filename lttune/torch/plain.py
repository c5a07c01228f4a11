"""The arithmetic of our kernels in plain PyTorch.

It gives the same bits as they do, so that a converted model can be checked on any machine. Only a
gate's activation and the sums of fp8 round differently.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from lttune.core.scheme import ROTATION_BLOCK, Scheme
from lttune.kernels.quantize import PIECE

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
}


def largest(dtype: torch.dtype) -> float:
    """What a symmetric range's largest magnitude becomes."""
    return float(torch.finfo(dtype).max) if dtype.is_floating_point else 127


def _divided(dividend: Tensor, divisor: float) -> Tensor:
    """PyTorch may multiply by the reciprocal of a plain number, which rounds differently."""
    return dividend / torch.full_like(dividend, divisor)


def rotated(x: Tensor) -> Tensor:
    """The orthonormal Hadamard transform of each whole block of the last dimension, in float32.

    It is its own inverse, and rotating both x and w leaves their product as it was.
    """
    x, whole = x.float(), x.shape[-1] // ROTATION_BLOCK * ROTATION_BLOCK
    blocks, distance = x[..., :whole], 1
    while distance < ROTATION_BLOCK:
        low, high = blocks.reshape(-1, 2, distance).unbind(1)
        blocks, distance = torch.stack((low + high, low - high), 1), 2 * distance
    blocks = blocks.view(*x.shape[:-1], whole) * ROTATION_BLOCK**-0.5
    return torch.cat((blocks, x[..., whole:]), -1)


def quantize(
    x: Tensor, scheme: Scheme, scale: Tensor | None = None, zero_point: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """As `lttune.quantize`, over the last dimension: values, scales and zero points, as float32."""
    x, dtype = rotated(x) if scheme.rotate else x.float(), getattr(torch, scheme.dtype)
    low, high = x.amin(-1, keepdim=True).clamp(max=0), x.amax(-1, keepdim=True).clamp(min=0)
    if scheme.per_tensor and not scheme.static and x.numel():
        low, high = low.amin().expand_as(low), high.amax().expand_as(high)
    size, zeros = torch.maximum(-low, high).abs(), torch.zeros_like(low)
    if scale is not None:
        scales = scale.reshape(()).expand_as(low)
        zero_points = zeros if zero_point is None else zeros + zero_point.reshape(())
    elif scheme.asymmetric:
        scales = _divided(high - low, 255).abs()
        zero_points = (-128 - low / scales).round().clamp(-128, 127)
    else:
        scales, zero_points = _divided(size, largest(dtype)), zeros
    scales = scales.where(size.isfinite() & scales.isfinite(), torch.nan)
    if dtype.is_floating_point:
        values = (x / scales).clamp(-largest(dtype), largest(dtype)).to(dtype).float()
    else:
        lowest = -128 if scheme.static or scheme.asymmetric else -127
        values = ((x / scales).round() + zero_points).clamp(lowest, 127)
    return values.where(scales > 0, 0), scales, zero_points.where(scales > 0, 0)


def norm_quantize(
    x: Tensor, weight: Tensor, eps: float, scheme: Scheme
) -> tuple[Tensor, Tensor, Tensor]:
    """As `lttune.norm_quantize`. Squares are added in float32 within a piece, in float64 beyond."""
    x, k = x.float(), x.shape[-1]
    values, scales, zero_points = quantize(x * weight, scheme)
    pieces = functional.pad(x * x, (0, -k % PIECE)).unflatten(-1, (-1, PIECE))
    squares = sum(pieces.unbind(-1), x.new_zeros(())).double().sum(-1, keepdim=True).float()
    return values, scales / (_divided(squares, k) + eps).double().sqrt().float(), zero_points


def gemm_dequant(
    quantized: tuple[Tensor, Tensor, Tensor], weight: Tensor, w_scale: Tensor, bias: Tensor | None
) -> Tensor:
    values, x_scale, zero_points = quantized
    sums = (values - zero_points).double() @ weight.double().T  # Exact for int8.
    sums = sums if weight.is_floating_point() else sums.int()
    y = sums.float() * w_scale * x_scale
    return y if bias is None else y + bias


def gated(y: Tensor, gate: str) -> Tensor:
    if not gate:
        return y
    gates, ups = y.chunk(2, -1)
    return ACTIVATIONS[gate](gates) * ups


def experts(
    x: Tensor, chosen: Tensor, weight: Tensor, w_scale: Tensor, gate: str, scheme: Scheme
) -> Tensor:
    """As `gather_gemm_scatter` after `quantize`. x has a row for each token or for each choice."""
    if len(x) != chosen.numel():
        x = x.repeat_interleave(chosen.shape[1], 0)
    y = x.new_zeros(len(x), weight.shape[1] // (2 if gate else 1))
    for expert, own in enumerate(zip(weight, w_scale.flatten(1), strict=True)):
        rows = chosen.flatten() == expert
        y[rows] = gated(gemm_dequant(quantize(x[rows], scheme), *own, None), gate).to(x.dtype)
    return y


def sum_choices(x: Tensor, weights: Tensor) -> Tensor:
    terms = x.float().view(*weights.shape, x.shape[1]) * weights.float()[..., None]
    return sum(terms.unbind(1), terms.new_zeros(())).to(x.dtype)
