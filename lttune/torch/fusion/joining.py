"""Holding siblings' weights as one matrix."""

import os
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor, nn

from lttune.core.scheme import ROW_BYTES
from lttune.torch.fusion.glue import Normed
from lttune.torch.layers.int8 import Fp8Linear, Int8Linear
from lttune.torch.layers.recognizing import is_watched
from lttune.torch.linear import int8_linear, padded

_STATIC_TERMS = ("input_scale", "input_zero_point")


class _Buffers(dict[str, Any]):
    """A sibling's `_buffers`, which lists in `changed` those that are no longer the join's.

    Comparing them at each call instead would cost a compiled model a guard for each.
    """

    def __init__(self, held: dict[str, Any], name: str, changed: list[str]) -> None:
        super().__init__(held)
        self._name, self._changed = name, changed
        self._ids = {term: id(tensor) for term, tensor in held.items()}

    def __setitem__(self, term: str, tensor: Any) -> None:
        super().__setitem__(term, tensor)
        key = f"{self._name}.{term}"
        if key in self._changed:
            self._changed.remove(key)
        if id(tensor) != self._ids.get(term):
            self._changed.append(key)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


class Join:
    """Siblings as one layer. Their own buffers become views of its tensors, so each still works
    alone, loads and saves as before, and no weight is held twice."""

    def __init__(self, layers: dict[str, Int8Linear]) -> None:
        self.parts, parts = layers, list(layers.values())
        self.sizes = [part.out_features for part in parts]
        self.out_features, scheme = sum(self.sizes), parts[0].scheme
        self.takes_norm = not (scheme.static or scheme.per_tensor)
        self.takes_gate = not scheme.fp8 and len(set(self.sizes)) == 1
        self.weight = padded(torch.cat([part._buffers["weight"] for part in parts]))
        self.scale, self.bias, self.w_sums = (
            _concatenated(parts, name) for name in ("weight_scale", "bias", "w_sums")
        )
        static = {name: parts[0]._buffers[name] for name in _STATIC_TERMS}
        self.input_scale, self.input_zero_point = static.values()
        wholes = {
            "weight": self.weight,
            "weight_scale": self.scale,
            "bias": self.bias,
            "w_sums": self.w_sums,
        }
        self._changed: list[str] = []
        self._views, start = [], 0  # While they live, no other tensor can have their ids.
        for name, part in layers.items():
            held, rows = part._buffers, slice(start, start := start + part.out_features)
            views = {n: whole[rows] for n, whole in wholes.items() if held[n] is not None}
            self._views.append(held | views | static)
            part._buffers = _Buffers(self._views[-1], name, self._changed)
            part.joined_features = self.out_features
        # A slice may change the last bit of what reads it: other libraries' kernels choose their
        # code by alignment, and the CPU's by where a row ends.
        self.slices = self.weight.is_cuda and not any(size % ROW_BYTES for size in self.sizes)

    def is_current(self, owner: nn.Module) -> bool:
        """False once a sibling has been replaced, hooked, patched or given other tensors."""
        children = owner._modules
        for name, part in self.parts.items():
            if children[name] is not part or is_watched(part):
                return False
        return not self._changed

    def __call__(self, owner: nn.Module, x: Tensor | Normed) -> tuple[Tensor, ...] | None:
        """Each sibling's output, or None if the owner must call them one by one."""
        if not self.is_current(owner):
            return None
        split = torch.split_with_sizes if self.slices else torch.split_with_sizes_copy
        return tuple(split(self.forward(x), self.sizes, -1))

    def forward(self, x: Tensor | Normed, gate: str = "") -> Tensor:
        first = next(iter(self.parts.values()))
        x, norm_weight, eps = x if isinstance(x, Normed) else (x, None, 0.0)
        return int8_linear(
            x,
            self.weight,
            self.scale,
            self.bias,
            os.fspath(first.cache or ""),
            self.input_scale,
            self.input_zero_point,
            self.w_sums,
            first.per_tensor,
            first.rotate,
            gate,
            norm_weight,
            eps,
        )


def _concatenated(parts: list[Int8Linear], name: str) -> Tensor | None:
    given = [part._buffers[name] for part in parts]
    if all(term is None for term in given):
        return None
    # A sibling without a bias gets -0, the one number whose sum with any y is y, bit for bit.
    absent = (torch.full_like(part._buffers["weight_scale"], -0.0) for part in parts)
    return torch.cat([a if term is None else term for term, a in zip(given, absent, strict=True)])


def kind_of(module: nn.Module | None) -> Hashable:
    """What layers must have in common to share a GEMM. None for a module that cannot."""
    if module is None or type(module) not in (Int8Linear, Fp8Linear) or "forward" in vars(module):
        return None
    held = module._buffers
    static = [held[name] for name in _STATIC_TERMS if held[name] is not None]
    values = tuple(id(term) if term.is_meta else term.item() for term in static)
    return module.in_features, held["weight"].device, module.scheme, values
