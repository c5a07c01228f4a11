"""Keeping a module right that reads the weight of a layer it owns, as routers and Mamba do.

Such code was written for the float layer, so it gets float weights. All other code gets int8.
"""

import re
import warnings
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from lttune.errors import ArgumentError
from lttune.torch.layers import callers, terms


class Replaced(NamedTuple):
    """The float layer whose place an Int8Linear has taken in a model."""

    name: str
    dtype: torch.dtype
    transposed: bool  # transformers' Conv1D holds its weight as [K, N].


def read(layer: Any, name: str) -> Tensor | None:
    """The layer's `weight`, `weight_scale` or `bias`, as the code that asks for it expects it."""
    held = layer._buffers[name]
    if held is None or layer.replaces is None:
        return held
    # The compiler does not say whose code it traces, and drops floats that nothing uses.
    is_traced = torch.compiler.is_dynamo_compiling()
    if not is_traced and not callers.is_float_code():
        return held
    if name == "weight":
        return _floats(layer) if is_traced else _FloatWeight(layer)
    if name == "bias":
        return held.to(layer.replaces.dtype)
    return torch.ones_like(held) if is_traced else held  # The floats are scaled already.


def _floats(layer: Any) -> Tensor:
    held = layer._buffers
    floats = terms.dequantized(held["weight"], held["weight_scale"], layer.rotate)
    return (floats.T if layer.replaces.transposed else floats).to(layer.replaces.dtype).contiguous()


def _remedy(layer: Any) -> str:
    pattern = re.sub(r"(?<=\.)\d+(?=\.)", "*", layer.replaces.name)
    return f"pass skip=[{pattern!r}] to convert"


class _FloatWeight(Tensor):  # type: ignore[misc]
    """A weight whose floats are computed when they are used. Most owners ask only for its dtype."""

    layer: Any
    _METADATA = frozenset(
        {"device", "dim", "dtype", "is_cpu", "is_cuda", "is_floating_point", "is_meta", "ndim"}
        | {"numel", "requires_grad", "shape", "size"}
    )
    _WRITES = re.compile(r"[^_].*[^_]_|__(set|setitem|iadd|isub|imul|idiv|itruediv|ipow)__")

    def __new__(cls, layer: Any) -> "_FloatWeight":
        held, replaces = layer._buffers["weight"], layer.replaces
        shape = held.shape[::-1] if replaces.transposed else held.shape
        weight: _FloatWeight = Tensor._make_wrapper_subclass(
            cls, shape, dtype=replaces.dtype, device=held.device
        )
        weight.layer = layer
        return weight

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, function.__name__
        name = function.__self__.__name__ if name == "__get__" else name
        if name in cls._METADATA:
            with torch._C.DisableTorchFunctionSubclass():
                return function(*args, **kwargs)
        if name in ("data", "detach"):
            return args[0]
        target = args[0] if args else kwargs.get("tensor")
        if cls._WRITES.fullmatch(name) and isinstance(target, cls):
            changed = f"{target.layer.replaces.name}.weight"
            raise ArgumentError(f"the model changes {changed}, now int8; {_remedy(target.layer)}")
        args, kwargs = tree_map_only(cls, cls._computed, (args, kwargs))
        return function(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Reached from C++, which `__torch_function__` does not see."""
        args, kwargs = tree_map_only(cls, cls._computed, (args, kwargs or {}))
        return function(*args, **kwargs)

    def _computed(self) -> Tensor:
        warnings.warn(
            "the model reads an int8 layer's weight itself, so each call turns it back into "
            f"floats, which is slow; {_remedy(self.layer)}",
            stacklevel=1,
        )
        return _floats(self.layer)
