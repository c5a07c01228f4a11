"""Reading the state_dicts and the pickled models of releases whose int8 weights were buffers."""

import sys
from collections import namedtuple
from importlib import import_module
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from lttune.core.layer import Weight
from lttune.core.scheme import Scheme
from lttune.errors import ArgumentError
from lttune.torch import terms
from lttune.torch.weight import Int8Weight

_SHARED_TERMS = ("rotation_block", "input_scale", "input_zero_point")


def _weight(stored: dict[str, Tensor], name: str, dtype: Any, like: Scheme) -> Any:
    """`like` gives what was never stored."""
    mark, x_scale, zero_point = map(stored.get, _SHARED_TERMS)
    rotation = 0 if mark is None else 64 if mark.is_meta else int(mark)
    inputs = x_scale, zero_point, like.per_tensor, rotation
    given = Weight(stored[name], stored[f"{name}_scale"], None, *inputs)
    return Int8Weight.of(given, dtype, like.asymmetric and x_scale is None)


def exact_bias(bias: Tensor, dtype: torch.dtype) -> Tensor:
    """A bias was float32. It stays so where the model's dtype would round it."""
    is_exact = bias.is_meta or torch.equal(bias.to(dtype).to(bias.dtype), bias)
    return bias.to(dtype) if is_exact else bias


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
    new = _weight(stored | {name: values}, name, old.dtype, old.held.scheme)
    state[prefix + name] = new.T if old.order == "kn" else new
    del state[f"{prefix}{name}_scale"]
    if not any(f"{prefix}{other}_scale" in state for other in layer._parameters):
        for term in _SHARED_TERMS:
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
    like = Scheme(per_tensor=notes.pop("per_tensor", False), asymmetric="w_sums" in stored)
    for name in "rotate", "joined_features":
        notes.pop(name, None)
    if transposed:
        layer.__class__ = import_module("lttune.torch.layers.conv1d").Int8Conv1D
    layer.cache = notes.get("cache")
    for name in names:
        weight = _weight(stored, name, dtype, like)
        setattr(layer, name, weight.T if transposed else weight)
    if "weight" in names:
        bias = nn.Parameter(exact_bias(stored["bias"], dtype), False) if "bias" in stored else None
        layer.register_parameter("bias", bias)


def _blank_owner(base: type, _children: Any) -> Any:
    """A fused module becomes its own class again, and is fused by the table."""

    def set_state(module: nn.Module, state: dict[str, Any]) -> None:
        module.__class__, is_glued = base, bool(state.pop("_glued", None))
        module.__setstate__(state)
        import_module("lttune.torch.fusion.fusing").fuse_module(module, is_glued)

    return object.__new__(type(base.__name__, (base,), {"__setstate__": set_state}))


def _rejoin(*_: Any) -> None:
    """A hook of such modules, which now has nothing to do."""


# The modules that only pickles still name, and what they name in them.
_GONE: dict[str, dict[str, Any]] = {
    "layers.owners": {"Replaced": namedtuple("Replaced", "name dtype transposed")},
    "fusion.siblings": {
        "Child": namedtuple("Child", "name kind is_activation gate is_norm normed")
    },
    "fusion.owning": {"_blank_owner": _blank_owner, "_rejoin": _rejoin},
}
for _module, _names in _GONE.items():
    sys.modules[f"lttune.torch.{_module}"] = _alias = ModuleType(f"lttune.torch.{_module}")
    vars(_alias).update(_names)
