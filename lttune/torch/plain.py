"""The arithmetic of Int8Linear in plain PyTorch, for tensors on the CPU.

It gives the same bits as the kernels, so that a converted model can be checked on any machine.
"""

import torch
from torch import Tensor


def _divided(dividend: Tensor, divisor: float) -> Tensor:
    """PyTorch may multiply by the reciprocal of a plain number, which rounds differently."""
    return dividend / torch.full_like(dividend, divisor)


def quantize(x: Tensor) -> tuple[Tensor, Tensor]:
    """As `lttune.quantize`, over the last dimension. The values stay float32."""
    x = x.float()
    scales = _divided(x.abs().amax(dim=-1, keepdim=True), 127)
    scales = scales.where(scales.isfinite(), torch.nan)
    return (x / scales).round().clamp(-127, 127).where(scales > 0, 0), scales


def linear(x: Tensor, weight: Tensor, weight_scale: Tensor, bias: Tensor | None) -> Tensor:
    values, x_scale = quantize(x.detach())
    sums = (values.double() @ weight.double().T).int()  # float64 holds every sum exactly.
    y = sums.float() * weight_scale * x_scale
    return (y if bias is None else y + bias).to(x.dtype)
