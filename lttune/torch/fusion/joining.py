"""Holding siblings' weights as one matrix."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lttune.core.layer import KeptWeight
from lttune.core.scheme import ROW_BYTES
from lttune.torch import terms
from lttune.torch.layers.int8 import Int8Linear
from lttune.torch.layers.module import parameters_of
from lttune.torch.layers.stock import is_watched
from lttune.torch.weight import wrap

_BY_CHANNEL = ("w", "w_scale", "w_sums")


class Share(NamedTuple):
    join: "Join"
    place: int
    bias_address: int  # 0 if it has none.


class Join:
    """Siblings as one layer.

    Their weights and biases become views of its tensors, so each still works alone and none is held
    twice. Only those weights refer to it, so it is freed once they are offloaded or replaced.
    """

    def __init__(self, layers: Sequence[Int8Linear]) -> None:
        parts = [layer.weight.held for layer in layers]
        self.sizes = tuple(len(part.w) for part in parts)
        names = [name for name in _BY_CHANNEL if getattr(parts[0], name) is not None]
        wholes = {name: torch.cat([getattr(part, name) for part in parts]) for name in names}
        wholes["w"] = terms.padded(wholes["w"])
        self.fields = parts[0]._asdict() | wholes
        self.held = KeptWeight(**self.fields)
        self.bias = joined_bias(layers, self.sizes)
        self.takes_norm = not (self.held.per_tensor or self.held.scheme.static)
        start = 0
        for place, (layer, part) in enumerate(zip(layers, parts, strict=True)):
            rows = slice(start, start := start + len(part.w))
            views = {name: whole[rows] for name, whole in wholes.items()}
            old = layer.weight
            layer.weight = nn.Parameter(wrap(part._replace(**views), old.dtype), old.requires_grad)
            if self.bias is not None and layer.bias is not None:
                layer.bias.data = self.bias.detach()[rows]
            layer.weight.share = Share(self, place, _address(layer.bias))
        # A slice may change the last bit of what reads it: other libraries' kernels choose their
        # code by alignment, and the CPU's by where a row ends.
        self.slices = self.held.w.is_cuda and not any(size % ROW_BYTES for size in self.sizes)

    def split(self, y: Tensor) -> Any:
        split = torch.split_with_sizes if self.slices else torch.split_with_sizes_copy
        return split(y, self.sizes, -1)


def _address(bias: Tensor | None) -> int:
    return 0 if bias is None else bias.data_ptr()


def joined_bias(layers: Sequence[nn.Module], sizes: Sequence[int]) -> Tensor | None:
    biases = [parameters_of(layer)["bias"] for layer in layers]
    if not (given := [bias for bias in biases if bias is not None]):
        return None
    # A sibling without a bias gets -0, the one number whose sum with any y is y, bit for bit.
    absent = (given[0].new_full((size,), -0.0) for size in sizes)
    return torch.cat([a if b is None else b.detach() for b, a in zip(biases, absent, strict=True)])


def join_of(layers: Sequence[Any], is_compiling: bool = False) -> Join | None:
    """None once a sibling has been replaced, hooked, patched or given other tensors."""
    join, place = None, -1
    for layer in layers:
        # A compiled model would compare the types in Python, at each call.
        is_ours = isinstance(layer, Int8Linear) if is_compiling else type(layer) is Int8Linear
        if not is_ours or is_watched(layer):
            return None
        given = parameters_of(layer) if is_compiling else layer._parameters
        share = getattr(given.get("weight"), "share", None)
        if share is None or share.place != (place := place + 1) or "bias" not in given:
            return None
        if (join := join or share.join) is not share.join:
            return None
        # A compiler has no addresses, so a compiled model joins the biases at each call.
        if not is_compiling and share.bias_address != _address(given["bias"]):
            return None
    return join


def _kind(layer: Any) -> Hashable:
    """What layers must have in common to share a GEMM. None for a module that cannot."""
    if type(layer) is not Int8Linear or not layer.int8_weights() or layer.weight.is_meta:
        return None
    weight = layer.weight.held
    static = tuple(t.item() for t in (weight.x_scale, weight.x_zero_point) if t is not None)
    return weight.w.shape[1], weight.w.device, weight.scheme, static


def rejoin(layers: Sequence[Any]) -> None:
    if join_of(layers):
        return
    kinds = set(map(_kind, layers))
    if len(kinds) > 1 or None in kinds or len(set(layers)) < len(layers):
        return
    bias_dtypes = {layer.bias.dtype for layer in layers if layer.bias is not None}
    if len(bias_dtypes) < 2 and not any(map(is_watched, layers)):
        Join(layers)
