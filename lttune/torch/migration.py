"""Reading the state_dicts and the pickled models of releases whose int8 weights were buffers."""

import sys
from collections import namedtuple
from importlib import import_module
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from lttune.core.layer import Weight
from lttune.errors import ArgumentError
from lttune.torch import terms
from lttune.torch.weight import Int8Weight

_INPUT_TERMS = ("input_scale", "input_zero_point")


def _weight(
    stored: dict[str, Tensor], name: str, dtype: Any, per_tensor: bool, asymmetric: bool
) -> Any:
    mark, static = stored.get("rotation_block"), [stored.get(term) for term in _INPUT_TERMS]
    rotation = 0 if mark is None else 64 if mark.is_meta else int(mark)
    given = Weight(stored[name], stored[f"{name}_scale"], None, *static, per_tensor, rotation)
    return Int8Weight.of(given, dtype, asymmetric and static[0] is None)


def exact_bias(bias: Tensor, dtype: torch.dtype) -> Tensor:
    """A bias was float32. It stays so where the model's dtype would round it."""
    return (
        bias.to(dtype) if bias.is_meta or torch.equal(bias.to(dtype).to(bias.dtype), bias) else bias
    )


def upgrade_state(layer: nn.Module, name: str, state: dict[str, Any], prefix: str) -> None:
    """If `state` has this weight as 8-bit values beside their scales, make them an Int8Weight."""
    old, values = layer._parameters[name], state.get(prefix + name)
    if not isinstance(values, Tensor) or isinstance(values, Int8Weight):
        return
    if f"{prefix}{name}_scale" not in state:
        if not terms.is_wide(values):
            raise ArgumentError(f"it is {values.dtype}, and has no {name}_scale")
        return
    if terms.is_wide(values):  # Some programs cast a whole state_dict to floats.
        if not terms.fits(values, old.qdata.dtype):
            raise ArgumentError(f"it holds floats, and so cannot have a {name}_scale")
        values = values.to(old.qdata.dtype)
    stored = {key.removeprefix(prefix): state[key] for key in state if key.startswith(prefix)}
    new = _weight(
        stored | {name: values}, name, old.dtype, old.held.per_tensor, old.sums is not None
    )
    state[prefix + name] = new.T if old.order == "kn" else new
    del state[f"{prefix}{name}_scale"]
    if not any(f"{prefix}{other}_scale" in state for other in layer._parameters):
        for term in "rotation_block", *_INPUT_TERMS:
            state.pop(prefix + term, None)
    if "bias" in stored and layer._parameters.get("bias") is not None:
        state[f"{prefix}bias"] = bias = exact_bias(stored["bias"], layer.bias.dtype)
        layer.bias.data = layer.bias.data.to(bias.dtype)


def upgrade_layer(layer: nn.Module) -> None:
    """If this layer was pickled with buffers, make parameters of them."""
    stored, notes = {n: b for n, b in layer._buffers.items() if b is not None}, vars(layer)
    if not (names := [name for name in stored if f"{name}_scale" in stored]):
        return
    layer._buffers.clear()
    _, dtype, transposed = notes.pop("replaces", None) or ("", torch.float32, False)
    flags = notes.pop("per_tensor", False), "w_sums" in stored
    for name in "rotate", "joined_features":
        notes.pop(name, None)
    if transposed:
        layer.__class__ = import_module("lttune.torch.layers.conv1d").Int8Conv1D
    layer.cache = layer.cache
    for name in names:
        weight = _weight(stored, name, dtype, *flags)
        setattr(layer, name, weight.T if transposed else weight)
    if "weight" in names:
        bias = nn.Parameter(exact_bias(stored["bias"], dtype), False) if "bias" in stored else None
        layer.register_parameter("bias", bias)


def _blank_owner(base: type, _children: Any) -> Any:
    """A fused module becomes its own class again, and is fused by the table."""

    def set_state(module: nn.Module, state: dict[str, Any]) -> None:
        module.__class__, is_glued = base, bool(state.pop("_glued", None))
        module.__setstate__(state)
        hooks = module._load_state_dict_post_hooks
        for key in [key for key, hook in hooks.items() if hook is _rejoin]:
            del hooks[key]
        import_module("lttune.torch.fusion.fusing").fuse_module(module, is_glued)

    return object.__new__(type(base.__name__, (base,), {"__setstate__": set_state}))


def _rejoin(*_: Any) -> None:
    """Pickles name it, and `_blank_owner` removes it."""


def _plain_tuple(name: str, count: int) -> type:
    return namedtuple(name, [f"field_{place}" for place in range(count)])


# The modules that only pickles still name, and what they name in them.
for _module, _names in {
    "layers.owners": {"Replaced": _plain_tuple("Replaced", 3)},
    "fusion.siblings": {"Child": _plain_tuple("Child", 6)},
    "fusion.owning": {"_blank_owner": _blank_owner, "_rejoin": _rejoin},
}.items():
    sys.modules[f"lttune.torch.{_module}"] = _alias = ModuleType(f"lttune.torch.{_module}")
    vars(_alias).update(_names)
