"""The arithmetic of the int8 kernels in plain PyTorch.

It gives the same bits as they do, so that a converted model can be checked on any machine.
"""

import torch
from torch import Tensor

from lttune.core.scheme import ROTATION_BLOCK, Scheme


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
    x = rotated(x) if scheme.rotate else x.float()
    low, high = x.amin(-1, keepdim=True).clamp(max=0), x.amax(-1, keepdim=True).clamp(min=0)
    if scheme.per_tensor and not scheme.static and x.numel():
        low, high = low.amin().expand_as(low), high.amax().expand_as(high)
    largest, zeros = torch.maximum(-low, high).abs(), torch.zeros_like(low)
    if scale is not None:
        scales = scale.reshape(()).expand_as(low)
        zero_points = zeros if zero_point is None else zeros + zero_point.reshape(())
    elif scheme.asymmetric:
        scales = _divided(high - low, 255).abs()
        zero_points = (-128 - low / scales).round().clamp(-128, 127)
    else:
        scales, zero_points = _divided(largest, 127), zeros
    scales = scales.where(largest.isfinite() & scales.isfinite(), torch.nan)
    lowest = -128 if scheme.static or scheme.asymmetric else -127
    values = ((x / scales).round() + zero_points).clamp(lowest, 127)
    return values.where(scales > 0, 0), scales, zero_points.where(scales > 0, 0)


def gemm_dequant(
    quantized: tuple[Tensor, Tensor, Tensor], weight: Tensor, w_scale: Tensor, bias: Tensor | None
) -> Tensor:
    values, x_scale, zero_points = quantized
    sums = ((values - zero_points).double() @ weight.double().T).int()  # Exact in float64.
    y = sums.float() * w_scale * x_scale
    return y if bias is None else y + bias
