"""Bringing a layer's weight, scales and bias into the form that the kernels read."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lttune.core.scheme import ROTATION_BLOCK
from lttune.errors import ArgumentError
from lttune.torch import plain


def is_wide(weight: Tensor) -> bool:
    """Whether it holds floats of more than 8 bits."""
    return bool(weight.is_floating_point() and weight.element_size() > 1)


def quantized(
    weight: Tensor, rotate: bool, dtype: torch.dtype = torch.int8
) -> tuple[Tensor, Tensor]:
    """`dtype` [N, K] and float32 [N]: each output channel, symmetrically."""
    weight = plain.rotated(weight.detach()) if rotate else weight.detach().float()
    scale = weight.abs().amax(dim=1, keepdim=True) / (most := plain.largest(dtype))
    return narrowed((weight / scale).clamp(-most, most), dtype), scale[:, 0]


def narrowed(steps: Tensor, dtype: torch.dtype) -> Tensor:
    """The nearest values of int8 or fp8, and 0 for NaN."""
    steps, most = steps.nan_to_num(0), plain.largest(dtype)
    return (
        steps.clamp(-most, most) if dtype.is_floating_point else steps.round().clamp(-128, most)
    ).to(dtype)


def dequantized(weight: Tensor, scale: Tensor, rotate: bool) -> Tensor:
    floats = weight.float() * scale[:, None]
    return plain.rotated(floats) if rotate else floats


def rotation_mark(weight: Tensor) -> Tensor:
    return weight.new_full((1,), ROTATION_BLOCK, dtype=torch.int8)


def keeping_dtype(change: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """For `Module._apply`: it moves a tensor as `change` does, but never rounds it."""

    def moved(tensor: Tensor) -> Tensor:
        changed = change(tensor)
        return changed if changed.dtype == tensor.dtype else tensor.to(changed.device)

    return moved


def row_sums(weight: Tensor) -> Tensor:
    return weight.sum(dim=1, dtype=torch.int32)


def checked(name: str, given: Any, weight: Tensor) -> Tensor | None:
    """float32 [N] from one value, a vector or a column; but [1] for the input's terms."""
    if given is None:
        return None
    device = given.device if weight.is_meta and isinstance(given, Tensor) else weight.device
    terms = torch.as_tensor(given, dtype=torch.float32, device=device).detach().squeeze()
    count = 1 if name.startswith("input") else len(weight)
    if terms.shape not in ((), (count,)):
        allowed = "1 value" if count == 1 else f"1 or {count} values"
        raise ArgumentError(f"{name} must hold {allowed}, not {list(terms.shape)}")
    if name == "input_scale" and not terms.is_meta and not 0 < terms < torch.inf:
        raise ArgumentError(f"input_scale must be positive and finite, not {terms:g}")
    if name == "input_zero_point":
        if not terms.is_meta and not _fits(terms, torch.int8):
            raise ArgumentError(f"{name} must be a whole number from -128 to 127, not {terms:g}")
        terms = terms.int()
    return terms.expand(count).contiguous()


def _fits(values: Tensor, dtype: torch.dtype) -> bool:
    return bool(torch.equal(values, narrowed(values, dtype).to(values.dtype)))


def loadable(stored: dict[str, Tensor], layer: Any) -> dict[str, Tensor]:
    """A layer's part of a state_dict, fit to be copied in: a copy alone would truncate floats."""
    stored, held = dict(stored), layer._buffers
    dtype = held["weight"].dtype
    if (weight := stored.pop("weight", None)) is not None:
        # Some programs cast a whole state_dict to floats, int8 weights and all.
        if not is_wide(weight) or ("weight_scale" in stored and _fits(weight, dtype)):
            if layer.rotate != ("rotation_block" in stored):
                raise ArgumentError(f"its weights are for rotate={not layer.rotate}")
            weight = weight.to(dtype) if is_wide(weight) else weight
        elif weight.dim() == 2:
            weight = weight.T if layer.replaces and layer.replaces.transposed else weight
            weight, stored["weight_scale"] = quantized(weight, layer.rotate, dtype)
            stored |= {"rotation_block": held["rotation_block"]} if layer.rotate else {}
        if weight.dtype != dtype:
            raise ArgumentError(f"its weight is {weight.dtype} {list(weight.shape)}")
        stored["weight"] = weight
    # Checkpoints hold the scales as a column, or as one for all channels.
    if (scale := stored.get("weight_scale")) is not None:
        stored["weight_scale"] = scale.reshape(-1).expand(
            layer.out_features if scale.numel() == 1 else -1
        )
    return stored
