"""Layers in fp8 (e4m3), simulated: operands are rounded to it, and multiplied in float32."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from lttune.torch.layers.replacing import weights_of

_DTYPE = torch.float8_e4m3fn


class Scales(NamedTuple):
    """The rows and columns of w that share a scale. In x, each row has its own."""

    rows: int
    columns: int | None  # None is all.


BLOCK_SCALES = Scales(128, 128)  # As in DeepSeek-V3's and Qwen3's checkpoints.
ROW_SCALES = Scales(1, None)  # As in llm-compressor's FP8_DYNAMIC.


def rounded(matrix: Tensor, scales: Scales) -> Tensor:
    (n, k), rows, columns = matrix.shape, scales.rows, scales.columns or matrix.shape[1]
    padded = functional.pad(matrix, (0, -k % columns, 0, -n % rows))
    blocks = padded.unflatten(1, (-1, columns)).unflatten(0, (-1, rows))
    most = torch.finfo(_DTYPE).max
    scale = (blocks.abs().amax((1, 3), keepdim=True) / most).clamp(min=torch.finfo().tiny)
    values = (blocks / scale).clamp_(-most, most).to(_DTYPE).float()
    return values.mul_(scale).reshape(padded.shape)[:n, :k]


def _linear(scales: Scales, w: Tensor, bias: Tensor | None, x: Tensor) -> Tensor:
    rows = rounded(x.flatten(0, -2), scales._replace(rows=1))
    return functional.linear(rows, rounded(w, scales), bias).unflatten(0, x.shape[:-1])


def _experts(
    scales: Scales, layer: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    y = torch.zeros_like(hidden_states)
    for expert in top_k_index.unique().tolist():
        tokens, choices = (top_k_index == expert).nonzero(as_tuple=True)
        inner = _linear(scales, layer.gate_up_proj[expert], None, hidden_states[tokens])
        outer = _linear(scales, layer.down_proj[expert], None, layer._apply_gate(inner))
        y.index_add_(0, tokens, outer * top_k_weights[tokens, choices, None])
    return y


def simulated(scales: Scales, layer: Any) -> Callable[..., Tensor]:
    """What takes the place of a float32 layer, or of stacked experts."""
    if (w := weights_of(layer).get("weight")) is None:
        return partial(_experts, scales, layer)
    return partial(_linear, scales, w, layer.bias)
