"""Holding siblings' weights as one matrix, and giving their owner the `forward` that uses it."""

import logging
import os
import warnings
from collections import Counter
from collections.abc import Callable, Hashable
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from lttune.core.scheme import ROW_BYTES
from lttune.torch.fusion.rewriting import Rewritten, rewritten
from lttune.torch.fusion.siblings import Child
from lttune.torch.layers.int8 import Int8Linear
from lttune.torch.linear import int8_linear, padded

_ACTIVATION_MODULES = ("torch.nn.modules.activation", "transformers.activations")
_STATIC_TERMS = ("input_scale", "input_zero_point")
_log = logging.getLogger("lttune")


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
        self.out_features = sum(self.sizes)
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
            if children[name] is not part or part._forward_hooks or part._forward_pre_hooks:
                return False
            if "forward" in part.__dict__:
                return False
        return not self._changed

    def __call__(self, owner: nn.Module, x: Tensor) -> tuple[Tensor, ...] | None:
        """Each sibling's output, or None if the owner must call them one by one."""
        if not self.is_current(owner):
            return None
        split = torch.split_with_sizes if self.slices else torch.split_with_sizes_copy
        return tuple(split(self.forward(x), self.sizes, -1))

    def forward(self, x: Tensor) -> Tensor:
        first = next(iter(self.parts.values()))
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
        )


def _concatenated(parts: list[Int8Linear], name: str) -> Tensor | None:
    given = [part._buffers[name] for part in parts]
    if all(term is None for term in given):
        return None
    # A sibling without a bias gets -0, the one number whose sum with any y is y, bit for bit.
    absent = (torch.full_like(part._buffers["weight_scale"], -0.0) for part in parts)
    return torch.cat([a if term is None else term for term, a in zip(given, absent, strict=True)])


def _kind(module: nn.Module | None) -> Hashable:
    """What layers must have in common to share a GEMM. None for a module that cannot."""
    if module is None or type(module) is not Int8Linear or "forward" in vars(module):
        return None
    held = module._buffers
    static = [held[name] for name in _STATIC_TERMS if held[name] is not None]
    values = tuple(id(term) if term.is_meta else term.item() for term in static)
    return module.in_features, held["weight"].device, module.scheme, values


def _unjoined(owner: nn.Module, _: Tensor) -> None:
    """Stands in for the join of siblings that no longer have enough in common."""


class Owner(nn.Module):  # type: ignore[misc]
    """Mixed into the class of a module whose `forward` is rewritten, to keep its joins current."""

    _unfused: tuple[type, tuple[Child, ...]]
    _groups: tuple[tuple[str, ...], ...]
    _joins: tuple[Callable[[nn.Module, Tensor], Any], ...] = ()

    def _join(self, *_: Any) -> None:
        joins = list(self._joins) or [_unjoined] * len(self._groups)
        for index, names in enumerate(self._groups):
            if isinstance(join := joins[index], Join) and join.is_current(self):
                continue
            layers = {name: self._modules.get(name) for name in names}
            for layer in layers.values():
                if isinstance(layer, Int8Linear):
                    layer.joined_features, layer._buffers = None, dict(layer._buffers)
            kinds = set(map(_kind, layers.values()))
            joins[index] = Join(layers) if len(kinds) == 1 and None not in kinds else _unjoined
        self._joins = tuple(joins)

    def _apply(self, *arguments: Any, **options: Any) -> Any:
        super()._apply(*arguments, **options)
        self._join()
        return self

    def __reduce_ex__(self, _: Any) -> tuple[Any, ...]:
        """The class has no name to be imported by, and a copy must join its own layers."""
        state = super().__getstate__()
        state.pop("_joins", None)
        return _blank_owner, self._unfused, state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._join()


@cache
def _owner_class(base: type, children: tuple[Child, ...]) -> Any:
    found: Rewritten | None = rewritten(base.forward, children)  # type: ignore[attr-defined]
    if not found:
        return base
    names = {"__module__": base.__module__, "__qualname__": base.__qualname__}
    members = {"forward": found.forward, "_groups": found.groups, "_unfused": (base, children)}
    return type(base.__name__, (Owner, base), names | members)


def _blank_owner(base: type, children: tuple[Child, ...]) -> Any:
    """Pickled models name this function, and `_rejoin`."""
    return object.__new__(_owner_class(base, children))


def _rejoin(module: nn.Module, _: Any) -> None:
    if isinstance(module, Owner):
        module._join()


def joins(model: nn.Module) -> list[Join]:
    """Those that run."""
    owners = [module for module in model.modules() if isinstance(module, Owner)]
    return [j for each in owners for j in each._joins if isinstance(j, Join) and j.is_current(each)]


def join_siblings(model: nn.Module) -> None:
    # A layer's weights can lie in one joined matrix only.
    places = Counter(child for module in model.modules() for child in module._modules.values())
    for module in model.modules():
        if isinstance(module, Owner):
            module._join()
        elif "forward" not in vars(module):
            kinds = {n: _kind(c) if places[c] == 1 else None for n, c in module._modules.items()}
            numbers = {kind: n for n, kind in enumerate(dict.fromkeys([None, *kinds.values()]))}
            children = tuple(
                Child(name, numbers[kinds[name]] or None, type(c).__module__ in _ACTIVATION_MODULES)
                for name, c in module._modules.items()
            )
            base: type = type(module)
            if (fused := _owner_class(base, children)) is not base:
                module.__class__ = fused
                module.register_load_state_dict_post_hook(_rejoin)
                module._join()
    if found := joins(model):
        _log.info("%d layers run as %d", sum(len(join.parts) for join in found), len(found))
    else:
        warnings.warn("fuse=True found no layers that are sure to read one input", stacklevel=3)
