"""What every module with int8 weights does as it is moved, given weights and loaded."""

import os
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from lttune.core.resources import FilePath, cache_path
from lttune.errors import ArgumentError
from lttune.torch import migration
from lttune.torch.weight import Int8Weight

_is_dynamo_compiling = torch.compiler.is_dynamo_compiling


class _Parameters(dict[str, Any]):
    """A module's `_parameters`. Whatever writes to it also writes to `shadows`."""

    def __init__(self, given: dict[str, Any]) -> None:
        self.shadows: dict[str, Any] = {}
        self.update(given)

    def __setitem__(self, name: str, value: Any) -> None:
        super().__setitem__(name, value)
        has_shadow = isinstance(value, Int8Weight) and not torch.compiler.is_compiling()
        self.shadows[name] = value._shadow() if has_shadow else value

    def __delitem__(self, name: str) -> None:
        super().__delitem__(name)
        del self.shadows[name]

    def update(self, given: dict[str, Any]) -> None:  # type: ignore[override]
        for name, value in given.items():
            self[name] = value


def parameters_of(layer: Any) -> Any:
    """Under torch.compile, with a shadow in the place of each int8 weight.

    At each call, a compiled model checks in Python every tensor subclass that it has touched. For
    all of a model's weights, that would add a fifth to a decode step.
    """
    return layer._shadows if _is_dynamo_compiling() else layer._parameters


class Int8Module(nn.Module):  # type: ignore[misc]  # PyTorch is optional, so untyped here.
    def __init__(self) -> None:
        nn.Module.__init__(self)
        self._parameters: dict[str, Any] = {}
        self.cache = ""  # A file of tuned plans.

    def int8_weights(self) -> dict[str, Int8Weight]:
        return {name: p for name, p in self._parameters.items() if isinstance(p, Int8Weight)}

    def __setattr__(self, name: str, value: Any) -> None:
        """Floats that take the place of an int8 weight are quantised."""
        if name == "_parameters":
            self._shadows = (value := _Parameters(value)).shadows
        elif name == "cache":
            value = os.fspath(cache_path(value).absolute()) if value else ""
        elif isinstance(old := self._parameters.get(name), Int8Weight) and value is not None:
            value = old.holding(value)
        if isinstance(value, Int8Weight) and not isinstance(value, nn.Parameter):
            value = nn.Parameter(value, requires_grad=False)
        super().__setattr__(name, value)

    def _is_unchanged_by(self, change: Callable[[Tensor], Tensor]) -> bool:
        if self._modules or self._buffers:
            return False
        for given in self._parameters.values():
            if given is not None:
                for tensor in given.parts if type(given) is Int8Weight else (given, given.grad):
                    if tensor is not None and change(tensor) is not tensor:
                        return False
        return True

    def _apply(self, change: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """`half()` and its like change the floats that a weight shows, and none of its values.

        PyTorch would swap the weight for its new self, which fails once a compiler has seen it.
        """

        def move(tensor: Tensor) -> Tensor:
            sample = change(tensor.new_empty(0))
            return change(tensor) if sample.dtype == tensor.dtype else tensor.to(sample.device)

        # sentence-transformers moves a model to where it is already, at every call.
        if self._is_unchanged_by(change):
            return self
        weights = self.int8_weights()
        try:
            self._parameters.update(dict.fromkeys(weights))
            super()._apply(change, recurse)
            for name, old in weights.items():
                new = old.moved(move, change(old.qdata.new_empty(0, dtype=old.dtype)).dtype)
                if new.qdata is not old.qdata or new.dtype != old.dtype:
                    weights[name] = nn.Parameter(new, old.requires_grad)
        finally:
            self._parameters.update(weights)
        return self

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        """Floats are quantised as they are copied. An int8 weight brings its own scheme."""
        for name, old in self.int8_weights().items():
            try:
                migration.upgrade_state(self, name, state, prefix)
            except ArgumentError as error:
                raise ArgumentError(f"cannot load {prefix}{name}: {error}") from None
            new = state.get(prefix + name)
            if not isinstance(new, Int8Weight) or (new.order, new.shape) != (old.order, old.shape):
                continue
            if (scheme := new.held.scheme) != old.held.scheme or scheme.static:
                setattr(self, name, new.to(old.device, old.dtype, copy=True))
        super()._load_from_state_dict(state, prefix, *rest)

    def __getstate__(self) -> Any:
        return super().__getstate__() | {"_parameters": dict(self._parameters), "_shadows": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._parameters = state["_parameters"]
        migration.upgrade_layer(self)


def check_module(model: object) -> None:
    if not isinstance(model, nn.Module):
        remedy = "of a pipeline, give a part such as pipeline.transformer"
        raise ArgumentError(f"model must be an nn.Module, not a {type(model).__name__}; {remedy}")


def layers_of(model: nn.Module) -> dict[str, Int8Module]:
    check_module(model)
    found = {name: each for name, each in model.named_modules() if isinstance(each, Int8Module)}
    if not found:
        raise ArgumentError("model has no Int8Linear layer; call lttune.torch.convert first")
    return found


def use_cache(model: nn.Module, path: FilePath | None) -> None:
    for module in model.modules():
        if path and isinstance(module, Int8Module):
            module.cache = path  # type: ignore[assignment]
