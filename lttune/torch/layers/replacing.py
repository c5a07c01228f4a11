"""Which float layers only compute a linear, and putting int8 layers in their place."""

import inspect
from collections.abc import Callable

from torch import Tensor, nn
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear

from lttune.errors import ArgumentError
from lttune.torch import terms
from lttune.torch.layers import experts, stock
from lttune.torch.layers.int8 import Dense, Int8Linear
from lttune.torch.layers.module import Int8Module
from lttune.torch.weight import Int8Weight

# All that a subclass of nn.Linear may define.
_HARMLESS_METHODS = {"__init__", "__repr__", "extra_repr", "reset_parameters"}


def is_conv1d(module: nn.Module) -> bool:
    """transformers' Conv1D is a linear layer with its weight transposed."""
    return stock.stock_name(type(module)) == "Conv1D"


def _is_linear(kind: type) -> bool:
    if stock.stock_name(kind) in ("Conv1D", "FalconLinear"):  # These spell a linear layer out.
        return True
    # nn.MultiheadAttention holds one of the latter, and never calls it.
    if not issubclass(kind, nn.Linear) or issubclass(kind, NonDynamicallyQuantizableLinear):
        return False
    return all(
        name in _HARMLESS_METHODS or not (inspect.isroutine(member) or isinstance(member, property))
        for base in kind.__mro__
        if base not in nn.Linear.__mro__
        for name, member in vars(base).items()
    )


def weights_of(module: nn.Module) -> dict[str, Tensor]:
    """Those that an int8 layer in its place would hold, as [..., N, K], if there is such."""
    names = ("weight",) * _is_linear(type(module)) or experts.STACKS * experts.are_experts(module)
    # A weight that is no parameter is computed, by a hook or a parametrisation.
    if not all(name in module._parameters for name in names):
        return {}
    return {n: module.weight.T if is_conv1d(module) else module._parameters[n] for n in names}


def is_replaceable(module: nn.Module) -> bool:
    """Whether the module holds float weights, and an int8 layer would do all that it does."""
    if not (weights := weights_of(module)):
        return False
    held = dict(module.named_parameters())
    # Others are lazy, sharded, or another library's.
    are_plain = all(type(held[n]) is nn.Parameter and terms.is_wide(held[n]) for n in weights)
    has_more = held.keys() - {*weights, "bias"} or any(True for _ in module.buffers())
    if not are_plain or has_more or not all(weight.numel() for weight in held.values()):
        return False
    if hasattr(module, "_hf_hook"):  # accelerate has patched it, and perhaps offloaded it.
        is_own = getattr(module._old_forward, "__func__", None) is type(module).forward
        return is_own and not any(weight.is_meta for weight in held.values())
    return "forward" not in vars(module)


def int8_layer(old: nn.Module, weights: dict[str, Int8Weight]) -> Int8Module:
    """A layer like `old`, with these in the place of `weights_of(old)`."""
    if "weight" not in weights:
        return experts.Int8Experts(old, **weights)
    kind: type[Dense] = Int8Linear
    if is_conv1d(old):
        from lttune.torch.layers.conv1d import Int8Conv1D

        kind = Int8Conv1D
    layer = kind.__new__(kind)
    layer._hold(weights["weight"], old.bias)
    return layer


def replace(model: nn.Module, names: list[str], make: Callable[[nn.Module], Int8Module]) -> None:
    """Put `make(layer)` under each name of one layer, with what else its model hung on it."""
    old = model.get_submodule(names[0])
    try:
        layer = make(old)
    except ArgumentError as error:
        raise ArgumentError(f"{names[0]}: {error}") from None
    for name, value in vars(old).items():
        is_setting = isinstance(value, int | float | str) and not hasattr(layer, name)
        is_hooks = name.startswith(("_forward_", "_backward_", "_is_full_backward_hook"))
        if is_hooks or name == "training" or (is_setting and not name.startswith("quantization")):
            setattr(layer, name, value)
    if hasattr(old, "_hf_hook"):  # It brings the input to this layer's GPU.
        from accelerate.hooks import add_hook_to_module

        add_hook_to_module(layer, old._hf_hook)
    for name in names:
        model.set_submodule(name, layer)
