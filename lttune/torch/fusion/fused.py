"""The subclasses that a fused model's modules get.

None copies a `forward`. A module computes ahead what its children are about to, and then runs as
it was written: a child that is given the very tensor that was foreseen takes its result. So every
module hands on a real tensor. Nothing is computed ahead where a hook or a patch could come between.
"""

import logging
import threading
import warnings
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import _global_forward_hooks, _global_forward_pre_hooks

from lttune.core.layer import Epilogue, Prologue
from lttune.torch.fusion import joining
from lttune.torch.fusion.table import TABLE, Block, Norm, Siblings
from lttune.torch.layers.int8 import shares
from lttune.torch.layers.stock import gate_of, is_watched, stock_name
from lttune.torch.linear import NO_PROLOGUE, linear
from lttune.torch.operators import is_traced, needs_gradient

_log = logging.getLogger("lttune")
_is_compiling, _is_any_autocast_enabled = (
    torch.compiler.is_compiling,
    torch._C._is_any_autocast_enabled,
)


class _Ahead(threading.local):
    def __init__(self) -> None:
        self.block: FusedBlock | None = None  # The one that this thread is in.
        self.product: tuple[Tensor, nn.Module, Tensor] | None = None  # Of a norm, for its reader.


_ahead = _Ahead()


class Fused(nn.Module):  # type: ignore[misc]
    _base: Any
    _base_forward: Any  # As it was when the table was looked up.
    _entry: Any

    def __reduce_ex__(self, _: Any) -> tuple[Any, ...]:
        """The class has no name to be imported by."""
        return _blank, (self._base,), self.__getstate__()


class FusedSiblings(Fused):
    _gate = ""
    _activation_forward: Any = None

    def _layers(self) -> list[Any]:
        children = self._modules
        return [children[name] for name in self._entry.layers]

    def _multiply(self, x: Tensor, prologue: Prologue = NO_PROLOGUE, normed: Any = None) -> Any:
        """The layers' joined output, gated if they have a gate. None if they must run apart."""
        layers = self._layers()
        if _global_forward_hooks or _global_forward_pre_hooks:
            return None
        if self._base.forward is not self._base_forward or not (join := joining.join_of(layers)):
            return None
        if self._gate:
            activation = self._modules[self._entry.activation]
            if type(activation).forward is not self._activation_forward or is_watched(activation):
                return None
        if torch.is_grad_enabled():
            own = [tensor for layer in layers for tensor in layer._parameters.values()]
            if needs_gradient(x, prologue.norm_weight, *own):
                return None
        weight = join.weight
        if normed is not None and (weight.per_tensor or weight.x_scale is not None):
            return None
        bias = joining.joined_bias(layers, join.sizes) if _is_compiling() else join.bias
        y = linear(x, weight, prologue, Epilogue(bias, self._gate), layers[0].cache, normed)
        return y if self._gate else dict(zip(layers, join.split(y), strict=True))

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        x = args[0] if args else kwargs.get("hidden_states")
        if not _is_compiling() and (ready := _ahead.product) and ready[0] is x and ready[1] is self:
            y, _ahead.product = ready[2], None
        elif x is None or (y := self._multiply(x)) is None:
            return self._base.forward(self, *args, **kwargs)
        if self._gate:
            return self._modules["down_proj"](y)
        shares.now = x, y
        try:
            return self._base.forward(self, *args, **kwargs)
        finally:
            shares.now = None

    def _glue(self, glue: bool) -> None:
        activation = self._modules.get(self._entry.activation)
        join = joining.join_of(self._layers())
        can_gate = glue and join and not join.weight.scheme.fp8 and len(set(join.sizes)) == 1
        self._gate = gate_of(activation) if can_gate else ""
        self._activation_forward = type(activation).forward if self._gate else None

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        super()._apply(*args, **kwargs)
        _rejoin(self)
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        _rejoin(self)


class FusedBlock(Fused):
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        # A compiler joins a norm to the residual add instead.
        if _is_compiling() or self._base.forward is not self._base_forward:
            return self._base.forward(self, *args, **kwargs)
        _ahead.block = self
        try:
            return self._base.forward(self, *args, **kwargs)
        finally:
            _ahead.block = _ahead.product = None


class FusedNorm(Fused):
    _reader: str  # Its name in the block.

    def _prologue(self) -> Prologue:
        eps, adds_one = self._entry
        return Prologue(self._parameters.get("weight"), getattr(self, eps), adds_one)

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        """The kernel that quantises for its reader also writes the floats that it returns."""
        if args and not is_traced(x := args[0]) and (block := _ahead.block) is not None:
            reader, prologue = block._modules[self._reader], self._prologue()
            is_plain = self._base.forward is self._base_forward and not _is_any_autocast_enabled()
            is_plain = is_plain and getattr(prologue.norm_weight, "dtype", None) == x.dtype
            if (
                is_plain
                and isinstance(reader, FusedSiblings)
                and not (is_watched(self) or is_watched(reader))
            ):
                normed = torch.empty_like(x, memory_format=torch.contiguous_format)
                if (y := reader._multiply(x, prologue, normed)) is not None:
                    _ahead.product = normed, reader, y
                    return normed
        return self._base.forward(self, *args, **kwargs)


_MIXINS = {Siblings: FusedSiblings, Block: FusedBlock, Norm: FusedNorm}


@cache
def _fused_class(base: Any, forward: Any) -> type:
    entry, names = TABLE[base.__name__], {"__module__": base.__module__}
    members = {"_base": base, "_base_forward": staticmethod(forward), "_entry": entry}
    return type(base.__name__, (_MIXINS[type(entry)], base), names | members)


def _blank(base: Any) -> Any:
    """Pickled models name this function, and `_rejoin`."""
    return object.__new__(_fused_class(base, base.forward if stock_name(base) else None))


def _rejoin(module: FusedSiblings, *_: Any) -> None:
    joining.rejoin(module._layers())


def _entry(module: Any) -> Any:
    return module._entry if isinstance(module, Fused) else TABLE.get(stock_name(type(module)))


def _subclass(module: nn.Module) -> None:
    if not isinstance(module, Fused):
        module.__class__ = _fused_class(type(module), type(module).forward)
        if isinstance(module, FusedSiblings):
            module.register_load_state_dict_post_hook(_rejoin)


def fuse_module(module: nn.Module, glue: bool) -> None:
    """Its children must have had their turn."""
    entry, children = _entry(module), module._modules
    if (
        isinstance(entry, Siblings)
        and (glue or len(entry.layers) > 1)
        and "forward" not in vars(module)
    ):
        joining.rejoin(layers := [children.get(name) for name in entry.layers])
        if None not in layers and joining.join_of(layers):
            _subclass(module)
            module._glue(glue or bool(module._gate))
    elif isinstance(entry, Block) and glue:
        for name, reader in entry.feeds:
            norm = children.get(name)
            if isinstance(_entry(norm), Norm) and isinstance(children.get(reader), FusedSiblings):
                _subclass(module)
                _subclass(norm)
                norm._reader = reader


def fuse(model: nn.Module, glue: bool) -> None:
    for module in reversed(list(model.modules())):
        fuse_module(module, glue)
    if found := [layers for layers, _ in joined_calls(model)]:
        _log.info("%d layers run as %d", sum(map(len, found)), len(found))
    else:
        asked, name = "glue" if glue else "fuse", type(model).__name__
        message = f"{asked}=True found no layers of {name} that it can join, so they run unfused"
        warnings.warn(message, stacklevel=3)


def joined_calls(model: nn.Module) -> Iterator[tuple[list[Any], Callable[[Tensor], None]]]:
    """The layers of each join, and a function that launches all that a model's call may."""
    norms = {
        block._modules[norm._reader]: norm
        for block in model.modules()
        for norm in block.children()
        if isinstance(block, FusedBlock) and isinstance(norm, FusedNorm)
    }

    def run(module: FusedSiblings, x: Tensor) -> None:
        module._multiply(x)
        if module in norms:
            prologue = norms[module]._prologue()._replace(norm_weight=x.new_ones(x.shape[-1]))
            module._multiply(x, prologue, torch.empty_like(x))

    for module in model.modules():
        if isinstance(module, FusedSiblings) and joining.join_of(module._layers()):
            yield module._layers(), partial(run, module)
