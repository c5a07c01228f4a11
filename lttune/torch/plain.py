"""The arithmetic of our kernels in plain PyTorch.

It gives the same bits as they do, so that a converted model can be checked on any machine. Only a
gate's activation and the sums of fp8 round differently.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from lttune.core.layer import Epilogue, Prologue, Weight
from lttune.core.scheme import WIDE_ROTATION, Scheme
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


def _hadamard(x: Tensor, block: int) -> Tensor:
    """Of each block of x's rows. The rounds are in the order of cuda_src/operands/rotation.cuh."""
    y = x
    for distance in 1, 2, 4, 512, 256, 8, 16, 32, 64, 128:
        if distance < block:
            low, high = y.reshape(len(x) // (2 * distance), 2, distance, x.shape[1]).unbind(1)
            y = torch.stack((low + high, low - high), 1)
    return y.reshape(x.shape) * block**-0.5


def rotated(x: Tensor, rotation: int, back: bool = False) -> Tensor:
    """x in float32, with its last dimension rotated, or rotated `back`.

    Rotating both x and w leaves their product as it was.
    """
    if not rotation or not x.numel():
        return x.float()
    k, is_wide = x.shape[-1], rotation == WIDE_ROTATION
    lengths = {rotation: k // rotation * rotation}  # Of the blocks of each size, together.
    lengths |= {size: k & size for size in (512, 256, 128, 64, 32, 16, 8) if is_wide}
    lengths[1] = k - sum(lengths.values())
    places = torch.arange(k, device=x.device)[:, None]
    bits = (places & places >> 3) * (places < k - lengths[1]) * is_wide
    signs = 1 - 2 * ((bits ^ bits >> 1 ^ bits >> 2) & 1)
    columns = x.reshape(-1, k).T.contiguous().float()  # Each round then adds long runs.
    parts = (columns if back else columns * signs).split(list(lengths.values()))
    columns = torch.cat([_hadamard(part, size) for part, size in zip(parts, lengths, strict=True)])
    return (columns * signs if back else columns).T.contiguous().view(x.shape)


def quantize(
    x: Tensor, scheme: Scheme, scale: Tensor | None = None, zero_point: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """As `lttune.quantize`, over the last dimension: values, scales and zero points, as float32."""
    x, dtype = rotated(x, scheme.rotation), getattr(torch, scheme.dtype)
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


def _root_mean_square(x: Tensor, eps: float) -> Tensor:
    """Squares are added in float32 within a piece, and in float64 beyond."""
    x, k = x.float(), x.shape[-1]
    pieces = functional.pad(x * x, (0, -k % PIECE)).unflatten(-1, (-1, PIECE))
    squares = sum(pieces.unbind(-1), x.new_zeros(())).double().sum(-1, keepdim=True).float()
    return (_divided(squares, k) + eps).double().sqrt().float()


def norm_quantize(
    x: Tensor, norm: Prologue, scheme: Scheme, normed: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """As `lttune.norm_quantize`. `normed` gets the norm's floats."""
    weighted = x.float() * (norm.norm_weight.float() + int(norm.norm_adds_one))
    values, scales, zero_points = quantize(weighted, scheme)
    size = _root_mean_square(x, norm.norm_eps)
    if normed is not None:
        normed.copy_(weighted * size.reciprocal())
    return values, scales / size, zero_points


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


def linear(
    x: Tensor, weight: Weight, prologue: Prologue, epilogue: Epilogue, normed: Tensor | None = None
) -> Tensor:
    if prologue.norm_weight is None:
        quantized = quantize(x, weight.scheme, weight.x_scale, weight.x_zero_point)
    else:
        quantized = norm_quantize(x, prologue, weight.scheme, normed)
    y = gemm_dequant(quantized, weight.w, weight.w_scale, epilogue.bias)
    return gated(y, epilogue.gate).to(x.dtype)


def experts(x: Tensor, chosen: Tensor, stack: Weight, gate: str) -> Tensor:
    """As `gather_gemm_scatter` after `quantize`. x has a row for each token or for each choice."""
    if len(x) != chosen.numel():
        x = x.repeat_interleave(chosen.shape[1], 0)
    y = x.new_zeros(len(x), stack.w.shape[1] // (2 if gate else 1))
    for expert, (w, w_scale) in enumerate(zip(stack.w, stack.w_scale, strict=True)):
        rows, weight = chosen.flatten() == expert, stack._replace(w=w, w_scale=w_scale)
        y[rows] = linear(x[rows], weight, Prologue(), Epilogue(gate=gate))
    return y


def sum_choices(x: Tensor, weights: Tensor) -> Tensor:
    terms = x.float().view(*weights.shape, x.shape[1]) * weights.float()[..., None]
    return sum(terms.unbind(1), terms.new_zeros(())).to(x.dtype)
