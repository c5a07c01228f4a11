"""The subclasses that a fused model's modules get.

None copies a `forward`. While a module runs as it was written, some of its children have stand-ins,
which hand out what one GEMM has computed for them all. Each hands on a real tensor, and only for
the very input that was foreseen. There are none where a hook or a patch could come between.
"""

import threading
from collections.abc import Iterator
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import _global_forward_hooks, _global_forward_pre_hooks

from lttune.core.layer import NO_PROLOGUE, Epilogue, Prologue
from lttune.torch.eager import eager_linear
from lttune.torch.fusion import joining
from lttune.torch.fusion.table import TABLE, Norm, Siblings
from lttune.torch.layers.int8 import Int8Linear
from lttune.torch.layers.stock import gate_of, is_watched, stock_name
from lttune.torch.linear import linear
from lttune.torch.operators import is_traced, needs_gradient
from lttune.torch.weight import held

_is_compiling, _is_autocast = torch.compiler.is_compiling, torch._C._is_any_autocast_enabled
_LINEAR_FORWARD = Int8Linear.forward


class _StandIn(partial[Any]):
    """Calling it runs a function of the child, its first argument. In all else it is the child."""

    def __getattr__(self, name: str) -> Any:
        return getattr(self.args[0], name)


class _Thread(threading.local):
    def __init__(self) -> None:
        self.stand_ins: Any = None  # By child, of the fused module that it is in.


_thread = _Thread()
# What each fused class was made from. A compiled model checks this once, but an attribute or a
# method once for each module, at every call.
MADE_FROM: dict[type, tuple[Any, Any]] = {}


class Fused(nn.Module):  # type: ignore[misc]
    _gate = ""

    def __reduce_ex__(self, _: Any) -> tuple[Any, ...]:
        """The class has no name to be imported by."""
        return _blank, (MADE_FROM[type(self)][0], tuple(self._modules)), self.__getstate__()


def _finish(module: Fused, known: Any, args: Any, kwargs: Any) -> Any:
    """The module's result, given its gated product or its children's stand-ins."""
    if module._gate:
        return module._modules["down_proj"](known)
    outer, _thread.stand_ins = _thread.stand_ins, known
    try:
        return MADE_FROM[type(module)][0].forward(module, *args, **kwargs)
    finally:
        _thread.stand_ins = outer


def multiply(
    module: Fused, x: Tensor, prologue: Prologue = NO_PROLOGUE, compiled: bool = False
) -> Any:
    """What siblings read, and their stand-ins or gated product, unless they run apart."""
    base, entry = MADE_FROM[type(module)]
    is_known = stock_name(base) and Int8Linear.forward is _LINEAR_FORWARD
    if _global_forward_hooks or _global_forward_pre_hooks or not is_known:
        return None
    if not (join := joining.join_of(layers := siblings(module), compiled)):
        return None
    if (gate := module._gate) and gate != gate_of(module._modules[entry.activation]):
        return None
    if torch.is_grad_enabled():
        own = [tensor for layer in layers for tensor in layer._parameters.values()]
        if needs_gradient(x, prologue.norm_weight, *own):
            return None
    if (has_norm := prologue is not NO_PROLOGUE) and not join.takes_norm:
        return None
    bias = joining.joined_bias(layers, join.sizes) if compiled else join.bias
    if compiled or gate or has_norm:
        y = linear(x, held(join), prologue, Epilogue(bias, gate), layers[0].cache)
    else:
        y = eager_linear(x, join.held, bias, layers[0].cache)
    y, x = y if has_norm else (y, x)
    if gate:
        return x, y
    make, shares = partial if compiled else _StandIn, zip(layers, join.split(y), strict=False)
    return x, {layer: make(_share, layer, x, share) for layer, share in shares}


def siblings(module: Fused) -> list[Any]:
    return list(map(module._modules.get, MADE_FROM[type(module)][1].layers))


class FusedSiblings(Fused):
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        x = args[0] if args else kwargs.get("hidden_states")
        if x is None or not (found := multiply(self, x, NO_PROLOGUE, _is_compiling())):
            return MADE_FROM[type(self)][0].forward(self, *args, **kwargs)
        return _finish(self, found[1], args, kwargs)

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        super()._apply(*args, **kwargs)
        _rejoin(self)
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        _rejoin(self)


def _share(layer: nn.Module, foreseen: Tensor, share: Tensor, x: Tensor) -> Tensor:
    return share if x is foreseen else layer(x)


class FusedBlock(Fused):
    def readers(self) -> Iterator[tuple[nn.Module, FusedSiblings]]:
        """Each norm, and the child that may compute it."""
        for name, reader_name in MADE_FROM[type(self)][1].feeds:
            norm, reader = self._modules.get(name), self._modules.get(reader_name)
            if isinstance(reader, FusedSiblings) and not (is_watched(norm) or is_watched(reader)):
                yield norm, reader

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        base = MADE_FROM[type(self)][0]
        # A compiler joins a norm to the residual add instead.
        if not args or is_traced(args[0]) or _is_autocast() or not stock_name(base):
            return base.forward(self, *args, **kwargs)
        stand_ins = {norm: _StandIn(_norm, norm, reader) for norm, reader in self.readers()}
        return _finish(self, stand_ins, args, kwargs)


def prologue_of(norm: nn.Module, x: Tensor) -> Prologue | None:
    weight, entry = norm._parameters.get("weight"), TABLE.get(stock_name(type(norm)))
    if isinstance(entry, Norm) and getattr(weight, "dtype", None) is x.dtype:
        return Prologue(weight, getattr(norm, entry.eps), entry.adds_one, keeps_norm=True)
    return None


def _norm(norm: nn.Module, reader: FusedSiblings, x: Tensor) -> Tensor:
    """The kernel that quantises for the reader also writes the floats that this returns."""
    if (prologue := prologue_of(norm, x)) and (found := multiply(reader, x, prologue)):
        _thread.stand_ins[reader] = _StandIn(_read, reader, *found)
        return found[0]
    return norm(x)


def _read(reader: FusedSiblings, foreseen: Tensor, known: Any, *args: Any, **kwargs: Any) -> Any:
    is_foreseen = foreseen is (args[0] if args else kwargs.get("hidden_states"))
    return _finish(reader, known, args, kwargs) if is_foreseen else reader(*args, **kwargs)


def _child(name: str) -> property:
    def get(module: nn.Module) -> Any:
        if (child := module._modules.get(name)) is None:
            return module.__getattr__(name)
        return stand_ins.pop(child, child) if (stand_ins := _thread.stand_ins) else child

    return property(get)


@cache
def _fused_class(base: Any, children: tuple[str, ...]) -> type:
    entry, members = TABLE[base.__name__], {name: _child(name) for name in children}
    mixin = FusedSiblings if isinstance(entry, Siblings) else FusedBlock
    fused = type(base.__name__, (mixin, base), members | {"__module__": base.__module__})
    MADE_FROM[fused] = base, entry
    return fused


def _blank(base: Any, children: tuple[str, ...]) -> Any:
    """Pickled models name this function, and `_rejoin`."""
    return object.__new__(_fused_class(base, children))


def _rejoin(module: FusedSiblings, *_: Any) -> None:
    joining.rejoin(siblings(module))


def make_fused(module: nn.Module) -> None:
    if not isinstance(module, Fused):
        module.__class__ = _fused_class(module.__class__, tuple(module._modules))
        if isinstance(module, FusedSiblings):
            module.register_load_state_dict_post_hook(_rejoin)
