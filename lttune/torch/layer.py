"""The int8 linear layer."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from lttune.errors import ArgumentError
from lttune.runtime import caches, choice, explaining
from lttune.torch.linear import int8_linear

FilePath = str | os.PathLike[str]


def _terms(name: str, given: Tensor, weight: Tensor) -> Tensor:
    """One float32 for each channel, from one value, a vector or a column."""
    terms = torch.as_tensor(given, dtype=torch.float32, device=weight.device).detach().squeeze()
    if terms.shape not in ((), weight.shape[:1]):
        raise ArgumentError(f"{name} must hold 1 or {len(weight)} values, not {list(terms.shape)}")
    return terms.expand(len(weight)).contiguous()


class Int8Linear(nn.Module):  # type: ignore[misc]  # PyTorch is optional, so untyped here.
    """y = x @ (weight * weight_scale[:, None]).T + bias, with x quantised per token.

    `weight` is int8 [N, K]; `weight_scale` holds 1 or N values. x is float16, bfloat16 or float32
    [..., K], and y has its dtype and no gradient. `cache` names a file of tuned plans; without
    it, LTTUNE_CACHE does.
    """

    def __init__(
        self,
        weight: Tensor,
        weight_scale: Tensor,
        bias: Tensor | None = None,
        *,
        cache: FilePath | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(weight, Tensor) or weight.dtype != torch.int8 or weight.dim() != 2:
            raise ArgumentError("weight must be an int8 [N, K] tensor; else use from_linear")
        self.out_features, self.in_features = weight.shape
        self.cache = cache and str(Path(cache).absolute())
        self.register_buffer("weight", weight.detach().contiguous())
        self.register_buffer("weight_scale", _terms("weight_scale", weight_scale, weight))
        self.register_buffer("bias", None if bias is None else _terms("bias", bias, weight))

    @classmethod
    def from_linear(cls, linear: nn.Linear, *, cache: FilePath | None = None) -> "Int8Linear":
        """Quantise each output channel symmetrically, on whichever device the layer is."""
        weight = linear.weight.detach().float()
        scale = weight.abs().amax(dim=1, keepdim=True) / 127
        values = (weight / scale).nan_to_num(0).round().clamp(-127, 127).to(torch.int8)
        return cls(values, scale, linear.bias, cache=cache)

    def forward(self, x: Tensor) -> Tensor:
        return int8_linear(
            x, self.weight, self.weight_scale, self.bias, os.fspath(self.cache or "")
        )

    def explain(self, m: int, dtype: Any = torch.bfloat16) -> choice.Choice:
        """Which plan this layer gets for `m` tokens, and why."""
        cache = caches.load_once(os.fspath(self.cache)) if self.cache else None
        with torch.cuda.device(self.weight.device):
            shape = m, self.in_features, self.out_features
            return explaining.explain(*shape, out_dtype=dtype, constant_weights=True, cache=cache)

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, bias={self.bias is not None}"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """`model.half()` and its like move the scales and bias, but never round them."""

        def keeping_dtype(tensor: Tensor) -> Tensor:
            changed = fn(tensor)
            return changed if changed.dtype == tensor.dtype else tensor.to(changed.device)

        return super()._apply(keeping_dtype, recurse)
