"""From a W8A8 layer's tensors, as vLLM loads them, to those that `linear` takes."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lttune.cuda import nvrtc
from lttune.cuda.lt import cublaslt
from lttune.errors import ArgumentError
from lttune.ops.arguments import check_int8_sums
from lttune.runtime.caches import cache_in_use, rows_of
from lttune.torch.terms import padded


class Weights(NamedTuple):
    """In the order of vLLM's `layer_param_names`. With tensor parallelism, they are one rank's."""

    weight: Tensor
    scale: Tensor
    input_scale: Tensor | None
    input_zero_point: Tensor | None
    w_sums: Tensor | None


def check_setup() -> None:
    """Raise now what the first call would. This must not start CUDA, as vLLM may yet fork."""
    nvrtc.check_version()
    cublaslt.version()
    rows_of(cache_in_use(None))


def prepared(
    loaded: Weights, widths: Sequence[int], is_static: bool, is_symmetric: bool
) -> Weights:
    """`widths` are those of the layers that vLLM has joined, such as q, k and v."""
    weight, scale = loaded.weight.detach(), loaded.scale.detach().float().flatten()
    if weight.dtype != torch.int8 or weight.dim() != 2 or len(weight) != sum(widths):
        raise ArgumentError(f"its weight is {weight.dtype} {list(weight.shape)}, not int8 [N, K]")
    check_int8_sums(weight.shape[1], has_zero_points=not is_symmetric)
    if len(scale) == len(widths):
        scale = scale.repeat_interleave(torch.tensor(widths, device=scale.device))
    if len(scale) not in (1, len(weight)):
        raise ArgumentError(f"it has {len(scale)} scales for {len(weight)} channels")

    input_scale = zero_point = None
    if is_static and loaded.input_scale is not None:
        # Where the joined layers each have one, the largest covers them all.
        input_scale = loaded.input_scale.detach().float().max().reshape(1)
    if is_static and not is_symmetric:
        if loaded.input_zero_point is None or loaded.input_zero_point.numel() != 1:
            raise ArgumentError("its static activations do not have one zero point")
        zero_point = loaded.input_zero_point.detach().int().reshape(1)
    w_sums = None if is_symmetric else weight.sum(1, dtype=torch.int32)
    return Weights(padded(weight), scale, input_scale, zero_point, w_sums)
