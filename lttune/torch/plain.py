"""The arithmetic of our kernels in plain PyTorch.

It gives the same bits as they do, so that a converted model can be checked on any machine. Only an
activation and the sums of fp8 round differently.
"""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from lttune.core.layer import Epilogue, Prologue, Weight
from lttune.core.scheme import WIDE_GROUP, WIDE_ROTATION, Scheme, padded_length
from lttune.kernels.quantize import PIECE

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
}


def largest(dtype: torch.dtype) -> float:
    """What a symmetric range's largest magnitude becomes.

    For int8 it is 127, as in vLLM. transformers' simulation takes 127.5, so its logits differ.
    """
    return float(torch.finfo(dtype).max) if dtype.is_floating_point else 127


def _divided(dividend: Tensor, divisor: float) -> Tensor:
    """PyTorch may multiply by the reciprocal of a plain number, which rounds differently."""
    return dividend / torch.full_like(dividend, divisor)


def steps(x: Tensor, scales: Tensor, rotation: int) -> Tensor:
    """x / scales. After the wide rotation, the exact product with a 24-bit reciprocal."""
    if rotation != WIDE_ROTATION:
        return x / scales
    digits, exponents = scales.frexp()
    return x.double() * digits.reciprocal().double() * 2 ** -exponents.double()


def _mix(columns: Tensor, first: int, end: int) -> None:
    """The Hadamard transform's rounds from distance `first` up to `end`, wherever they fit."""
    while first < end:
        count = len(columns) // (2 * first)
        low, high = columns[: 2 * first * count].unflatten(0, (count, 2, first)).unbind(1)
        sums = low + high
        high.neg_().add_(low)
        low.copy_(sums)
        first *= 2


def _float16_units(columns: Tensor) -> Tensor:
    """For each input, the power of two that brings its span of the row below 2^-5."""
    spans = functional.pad(columns.abs(), (0, 0, 0, -len(columns) % WIDE_ROTATION))
    exponents = spans.unflatten(0, (-1, WIDE_ROTATION)).amax(1).view(torch.int32) >> 23
    units = ((exponents + 6).clamp(max=247) << 23).view(torch.float32)
    return units.repeat_interleave(WIDE_ROTATION, 0)[: len(columns)]


def rotated(x: Tensor, rotation: int, back: bool = False, as_kernel: bool = False) -> Tensor:
    """x in float32, with its last dimension rotated, or rotated `back`.

    Rotating both x and w leaves their product as it was. `as_kernel` rounds the wide rotation as
    cuda_src/operands/rotation.cuh does.
    """
    k, is_wide = x.shape[-1], rotation == WIDE_ROTATION
    if (
        not rotation
        or not x.numel()
        or not (length := k - k % (WIDE_GROUP if is_wide else rotation))
    ):
        return x.float()
    rows = x.detach().flatten(0, -2) if x.dim() > 1 else x.detach()[None]
    columns = rows.new_empty((k, rows.shape[0]), dtype=torch.float32).copy_(rows.T)
    part, places = columns[:length], torch.arange(length, device=x.device)[:, None]
    pairs = places & places >> 1 if is_wide else 0 * places
    signs = 1 - 2 * (sum(pairs >> bit for bit in (0, 2, 4, 6, 8)) & 1)
    sizes = [1 << bit for bit in reversed(range(32)) if length >> bit & 1]
    factors = torch.cat([part.new_full((size, 1), min(size, rotation) ** -0.5) for size in sizes])
    part *= 1 if back else signs
    if is_wide and as_kernel:
        units = _float16_units(columns)[:length]
        _mix(part.copy_((part / units).half()), 1, WIDE_GROUP)
        _mix(part.copy_((part / WIDE_GROUP).half()), WIDE_GROUP, rotation)
        factors = factors * WIDE_GROUP * units
    else:
        _mix(part, 1, rotation)
    part *= factors * signs if back else factors
    return columns.T.contiguous().view(x.shape)


def quantize(
    x: Tensor, scheme: Scheme, scale: Tensor | None = None, zero_point: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """As `lttune.quantize`, over the last dimension: values, scales and zero points, as float32."""
    x, dtype = rotated(x, scheme.rotation, as_kernel=True), getattr(torch, scheme.dtype)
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
        values = steps(x, scales, scheme.rotation).round().float()
        values = (values + zero_points).clamp(lowest, 127)
    return values.where(scales > 0, 0), scales, zero_points.where(scales > 0, 0)


def _root_mean_square(x: Tensor, eps: float) -> Tensor:
    """Squares are added in float32 within a piece, and in float64 beyond."""
    x, k = x.float(), x.shape[-1]
    pieces = functional.pad(x * x, (0, -k % PIECE)).unflatten(-1, (-1, PIECE))
    squares = sum(pieces.unbind(-1), x.new_zeros(())).double().sum(-1, keepdim=True).float()
    return (_divided(squares, k) + eps).double().sqrt().float()


def norm_quantize(x: Tensor, norm: Prologue, scheme: Scheme) -> tuple[Tensor, ...]:
    """As `lttune.norm_quantize`, and last the norm's floats."""
    weighted = x.float() * (norm.norm_weight.float() + int(norm.norm_adds_one))
    values, scales, zero_points = quantize(weighted, scheme)
    size = _root_mean_square(x, norm.norm_eps)
    return values, scales / size, zero_points, (weighted * size.reciprocal()).to(x.dtype)


def layer_norm(x: Tensor, norm: Prologue) -> Tensor:
    """In float32. A piece's sums are taken about its first element, and added up in float64."""
    x, k = x.float(), x.shape[-1]
    pieces = functional.pad(x, (0, -k % PIECE)).unflatten(-1, (-1, PIECE))
    first, each = pieces[..., 0].double(), (pieces - pieces[..., :1]).unbind(-1)
    offsets, squares = (reduce(torch.add, e).double() for e in (each, [e * e for e in each]))
    own = PIECE * first + offsets
    total, squares = (e.sum(-1, keepdim=True) for e in (own, squares + first * (own + offsets)))
    variance = _divided(_divided((squares * k - total * total).float().clamp(min=0), k), k)
    factor = (variance + norm.norm_eps).double().sqrt().float().reciprocal()
    y = (x - _divided(total.float(), k)) * factor
    y = y * (norm.norm_weight.float() + int(norm.norm_adds_one))
    return y if norm.norm_bias is None else y + norm.norm_bias.float()


def gemm_dequant(quantized: Any, weight: Tensor, w_scale: Tensor, bias: Tensor | None) -> Tensor:
    values, x_scale, zero_points = quantized[:3]
    sums = (values - zero_points).double() @ weight.double().T  # Exact for int8.
    sums = sums if weight.is_floating_point() else sums.int()
    y = sums.float() * w_scale * x_scale
    return y if bias is None else y + bias


def gated(y: Tensor, gate: str) -> Tensor:
    if not gate:
        return y
    gates, ups = y.chunk(2, -1)
    return ACTIVATIONS[gate](gates) * ups


def _packed(values: Tensor, *vectors: Tensor) -> Tensor:
    """For siblings. It has as many bytes as the kernels' form, in an order of its own."""
    padding = padded_length(k := values.shape[-1]) - k
    rest = torch.cat(vectors, -1).view(torch.int8)
    return torch.cat([rest, functional.pad(values.char(), (0, padding))], -1).contiguous()


def _quantized(x: Tensor, weight: Weight, first: Prologue) -> tuple[Tensor, ...]:
    if (packed := first.quantized) is not None:
        vectors = packed[..., :8].contiguous().view(torch.float32).chunk(2, -1)
        return packed[..., 8 : 8 + x.shape[-1]].float(), *vectors
    if first.norm_weight is None:
        return quantize(x, weight.scheme, weight.x_scale, weight.x_zero_point)
    if first.norm_centers:
        return *quantize(normed := layer_norm(x, first), weight.scheme), normed.to(x.dtype)
    return norm_quantize(x, first, weight.scheme)


def linear(x: Tensor, weight: Weight, first: Prologue, last: Epilogue) -> Any:
    x = x if first.residual is None else x + first.residual
    quantized = _quantized(x, weight, first)
    y = gated(gemm_dequant(quantized, weight.w, weight.w_scale, last.bias), last.gate)
    y = (ACTIVATIONS[last.activation](y) if last.activation else y).to(x.dtype)
    more = [(quantized[-1] if first.keeps_norm else x).contiguous()] if first.returns_floats else []
    more += [_packed(*quantized[:3])] if first.keeps_quantized else []
    return (y, *more) if more else y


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
