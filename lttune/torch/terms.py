"""Bringing a weight's values and scales into the form that the kernels read."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from lttune.core.layer import Weight
from lttune.core.scheme import MAX_ZERO_POINT_K, padded_length
from lttune.errors import ArgumentError
from lttune.torch import plain

EIGHT_BITS = (torch.int8, torch.float8_e4m3fn)
# Floats are quantised this many at a time: a float32 copy of all of them may not fit, and a CPU
# is fastest within its cache.
_CPU_STEP, _GPU_STEP = 2**18, 2**24


def is_wide(weight: Tensor | torch.dtype) -> bool:
    """Whether it holds floats of more than 8 bits."""
    dtype = weight if isinstance(weight, torch.dtype) else weight.dtype
    return bool(dtype.is_floating_point and dtype.itemsize > 1)


class Factors(NamedTuple):
    """The scales of fp8 values [..., K]: for each row, one for every so many columns."""

    scales: Tensor  # [..., ceil(K / columns)]
    columns: int

    def floats(self, values: Tensor, rows: slice) -> Tensor:
        scales = self.scales.flatten(0, -2)[rows].repeat_interleave(self.columns, 1)
        return values.float() * scales[:, : values.shape[1]]


def quantized(
    floats: Tensor, rotation: int, dtype: torch.dtype, factors: Factors | None = None
) -> tuple[Tensor, Tensor]:
    """`dtype` [..., K] and float32 [...]: each output channel, symmetrically."""
    rows, most = floats.detach().flatten(0, -2), plain.largest(dtype)
    values, scales = rows.new_empty(rows.shape, dtype=dtype), []
    step = 1 + (_CPU_STEP if rows.is_cpu else _GPU_STEP) // rows.shape[1]
    for some in (slice(first, first + step) for first in range(0, len(rows) or 1, step)):
        rotated = plain.rotated(
            factors.floats(rows[some], some) if factors else rows[some], rotation
        )
        scales.append(rotated.abs().amax(dim=1, keepdim=True) / most)
        values[some] = narrowed((rotated / scales[-1]).clamp(-most, most), dtype)
    return values.view(floats.shape), torch.cat(scales).view(floats.shape[:-1])


def narrowed(steps: Tensor, dtype: torch.dtype) -> Tensor:
    """The nearest values of int8 or fp8, and 0 for NaN."""
    steps, most = steps.nan_to_num(0), plain.largest(dtype)
    return (
        steps.clamp(-most, most) if dtype.is_floating_point else steps.round().clamp(-128, most)
    ).to(dtype)


def fits(values: Tensor, dtype: torch.dtype) -> bool:
    return bool(torch.equal(values, narrowed(values, dtype).to(values.dtype)))


def padded(w: Tensor) -> Tensor:
    """A matrix with rows that the kernels read fastest: a view of a wider copy, if K is odd."""
    if w.dim() > 2 or padded_length(k := w.shape[-1]) == k:
        return w.contiguous()
    if w.stride() == (padded_length(k), 1):
        return w
    return w.new_zeros(len(w), padded_length(k))[:, :k].copy_(w)


def vector(name: str, given: Any, w: Tensor, shape: tuple[int, ...]) -> Tensor:
    """float32 of this shape, from one value, or from all of them in a vector or a column."""
    terms = torch.as_tensor(given, dtype=torch.float32, device=w.device).detach()
    if terms.numel() == 1:
        return terms.reshape(()).expand(shape).contiguous()
    if terms.squeeze().shape != (wanted := tuple(size for size in shape if size != 1)):
        allowed = f"1 or {' x '.join(map(str, wanted))} values" if wanted else "1 value"
        raise ArgumentError(f"{name} must hold {allowed}, not {list(terms.shape)}")
    return terms.reshape(shape).contiguous()


def checked(given: Weight, asymmetric: bool) -> Weight:
    """Its scales and its zero point may be numbers, or tensors of any dtype."""
    w, x_scale, zero_point = padded(given.w.detach()), given.x_scale, given.x_zero_point
    if x_scale is None and zero_point is not None:
        raise ArgumentError("input_zero_point needs input_scale; else pass asymmetric=True")
    if x_scale is not None and zero_point is None and asymmetric:
        raise ArgumentError("an asymmetric layer with input_scale needs input_zero_point")
    if x_scale is not None:
        x_scale = vector("input_scale", x_scale, w, (1,))
        if not w.is_meta and not 0 < x_scale < torch.inf:
            raise ArgumentError(f"input_scale must be positive and finite, not {x_scale[0]:g}")
    if zero_point is not None:
        zero_point = vector("input_zero_point", zero_point, w, (1,))
        if not w.is_meta and not fits(zero_point, torch.int8):
            limits = f"a whole number from -128 to 127, not {zero_point[0]:g}"
            raise ArgumentError(f"input_zero_point must be {limits}")
        zero_point, asymmetric = zero_point.int(), True
    if asymmetric and w.shape[-1] > MAX_ZERO_POINT_K:
        limit = f"K of at most {MAX_ZERO_POINT_K}, not {w.shape[-1]}"
        raise ArgumentError(f"asymmetric activations need {limit}, or int32 sums overflow")
    w_scale = vector("weight_scale", given.w_scale, w, w.shape[:-1])
    w_sums = w.sum(-1, dtype=torch.int32) if asymmetric else None
    per_tensor = bool(given.per_tensor) and x_scale is None
    return Weight(w, w_scale, w_sums, x_scale, zero_point, per_tensor, given.rotation)
