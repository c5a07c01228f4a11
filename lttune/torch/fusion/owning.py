"""Giving the owner of siblings the `forward` that joins them, and keeping its joins current."""

import itertools
import logging
import warnings
from collections import Counter
from collections.abc import Callable
from functools import cache
from typing import Any

from torch import Tensor, nn

from lttune.torch.fusion.glue import Normed
from lttune.torch.fusion.joining import Join, kind_of
from lttune.torch.fusion.rewriting import Rewritten, rewritten
from lttune.torch.fusion.siblings import Child
from lttune.torch.layers import recognizing
from lttune.torch.layers.int8 import Int8Linear
from lttune.torch.layers.recognizing import is_watched

_log = logging.getLogger("lttune")


def _unjoined(owner: nn.Module, _: Tensor) -> None:
    """Stands in for the join of siblings that no longer have enough in common."""


class Owner(nn.Module):  # type: ignore[misc]
    """Mixed into the class of a module whose `forward` is rewritten, to keep its joins current."""

    _unfused: tuple[type, tuple[Child, ...]]
    _groups: tuple[tuple[str, ...], ...]
    _normed_parameter: str
    _joins: tuple[Callable[[nn.Module, Tensor], Any], ...] = ()
    _glued: dict[str, nn.Module]  # Its children, as they were when they were recognised.

    def _is_unchanged(self, name: str) -> bool:
        child = self._modules[name]
        return child is self._glued[name] and not is_watched(child)

    def _gated(self, index: int, activation: str, gate: str, x: Any) -> Tensor | None:
        """None if the owner must run its own code."""
        join = self._joins[index]
        if isinstance(join, Join) and join.takes_gate and join.is_current(self):
            return join.forward(x, gate) if self._is_unchanged(activation) else None
        return None

    def _takes_normed(self) -> bool:
        return all(
            isinstance(j, Join) and j.takes_norm and j.is_current(self) for j in self._joins
        ) and all(self._is_unchanged(child.name) for child in self._unfused[1] if child.gate)

    def _normed(self, name: str, reader: str, x: Tensor) -> Tensor | Normed:
        """The norm of x, which is left to the child that reads it if that can take it."""
        norm, child = self._modules[name], self._modules[reader]
        can_take = self._is_unchanged(name) and self._is_unchanged(reader) and child._takes_normed()
        if can_take and (weight := norm._parameters["weight"]).dtype == x.dtype:
            return Normed(x, weight, recognizing.norm_eps(norm))
        return norm(x)

    def _run_every_way(self, join: Join, x: Tensor) -> None:
        """With and without each piece of glue that `forward` may hand to the join."""
        is_pair = join.takes_gate and len(join.parts) == 2
        gates = {"", *(child.gate for child in self._unfused[1] if is_pair)}
        inputs: list[Tensor | Normed] = [x]
        if self._glued and self._normed_parameter and join.takes_norm:
            inputs.append(Normed(x, x.new_ones(x.shape[-1]), 1e-6))
        for given, gate in itertools.product(inputs, gates):
            join.forward(given, gate)

    def _join(self, *_: Any) -> None:
        joins = list(self._joins) or [_unjoined] * len(self._groups)
        for index, names in enumerate(self._groups):
            if isinstance(join := joins[index], Join) and join.is_current(self):
                continue
            layers = {name: self._modules.get(name) for name in names}
            for layer in layers.values():
                if isinstance(layer, Int8Linear):
                    layer.joined_features, layer._buffers = None, dict(layer._buffers)
            kinds = set(map(kind_of, layers.values()))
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
    members["_normed_parameter"] = found.normed_parameter
    return type(base.__name__, (Owner, base), names | members)


def _blank_owner(base: type, children: tuple[Child, ...]) -> Any:
    """Pickled models name this function, and `_rejoin`."""
    return object.__new__(_owner_class(base, children))


def _rejoin(module: nn.Module, _: Any) -> None:
    if isinstance(module, Owner):
        module._join()


def joins(model: nn.Module) -> dict[Join, Owner]:
    """Those that run, and their owners."""
    owners = [module for module in model.modules() if isinstance(module, Owner)]
    return {j: o for o in owners for j in o._joins if isinstance(j, Join) and j.is_current(o)}


def _children(module: nn.Module, places: Counter[nn.Module], glue: bool) -> tuple[Child, ...]:
    # A layer's weights can lie in one joined matrix only.
    kinds = {n: kind_of(c) if places[c] == 1 else None for n, c in module._modules.items()}
    numbers = {kind: n for n, kind in enumerate(dict.fromkeys([None, *kinds.values()]))}

    def described(name: str, child: Any) -> Child:
        plain = Child(name, numbers[kinds[name]] or None, recognizing.is_activation(child))
        if not glue or child is None:
            return plain
        parameter = child._normed_parameter if isinstance(child, Owner) else ""
        return plain._replace(
            gate=recognizing.gate_of(child),
            is_norm=recognizing.is_rms_norm(child),
            normed_parameter=parameter,
        )

    return tuple(described(name, child) for name, child in module._modules.items())


def join_siblings(model: nn.Module, glue: bool = False) -> None:
    places = Counter(child for module in model.modules() for child in module._modules.values())
    # Children come first, as an owner hands its norms only to those that can take them.
    for module in reversed(list(model.modules())):
        if isinstance(module, Owner) and not glue:
            module._join()
        elif "forward" not in vars(module):
            children, was_owner = _children(module, places, glue), isinstance(module, Owner)
            base: type = module._unfused[0] if was_owner else type(module)
            if (fused := _owner_class(base, children)) is not base:
                module.__class__ = fused
                module._glued = dict(module._modules) if glue else {}
                if not was_owner:
                    module.register_load_state_dict_post_hook(_rejoin)
                module._join()
    if found := joins(model):
        _log.info("%d layers run as %d", sum(len(join.parts) for join in found), len(found))
    else:
        asked = "glue" if glue else "fuse"
        warnings.warn(f"{asked}=True found no layers that are sure to read one input", stacklevel=3)
