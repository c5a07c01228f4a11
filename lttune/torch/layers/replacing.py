"""Which float layers only compute a linear, and putting int8 layers in their place."""

import dis
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear

from lttune.errors import ArgumentError
from lttune.torch.layers import terms
from lttune.torch.layers.int8 import Int8Linear, Layer
from lttune.torch.layers.owners import Replaced

# All that the `forward` of a subclass may mention, and the only methods that it may define.
_LINEAR_WORDS = {"super", "forward", "weight", "bias", "T", "t"}
_LINEAR_WORDS |= {"torch", "nn", "functional", "F", "linear", "matmul"}
_LINEAR_METHODS = {"__init__", "__repr__", "extra_repr", "forward", "reset_parameters"}
_HOOKS = (
    "_forward_hooks",
    "_forward_hooks_always_called",
    "_forward_hooks_with_kwargs",
    "_forward_pre_hooks",
    "_forward_pre_hooks_with_kwargs",
)


def is_conv1d(module: nn.Module) -> bool:
    """transformers' Conv1D is a linear layer with its weight transposed."""
    return (type(module).__module__, type(module).__name__) == (
        "transformers.pytorch_utils",
        "Conv1D",
    )


def matrix(linear: nn.Module) -> Tensor:
    """[N, K]"""
    return linear.weight.T if is_conv1d(linear) else linear.weight


def is_replaceable(module: nn.Module) -> bool:
    """Whether the module holds float weights, and computes x @ weight.T + bias and nothing else."""
    if not (is_conv1d(module) or isinstance(module, nn.Linear)):
        return False
    weight, is_dispatched = module.weight, hasattr(module, "_hf_hook")
    if type(weight) not in (Tensor, nn.Parameter):  # Lazy, sharded, or another library's.
        return False
    if not terms.is_wide(weight):
        return False
    if weight.is_meta if is_dispatched else "forward" in vars(module):  # Offloaded, or patched.
        return False
    return is_conv1d(module) or type(module) is nn.Linear or _is_plain_subclass(module)


def _is_plain_subclass(module: nn.Linear) -> bool:
    # nn.MultiheadAttention holds one of these, and never calls it.
    if isinstance(module, NonDynamicallyQuantizableLinear):
        return False
    members = [
        (name, member)
        for base in type(module).__mro__
        if base not in nn.Linear.__mro__
        for name, member in vars(base).items()
        if inspect.isroutine(member) or isinstance(member, property)
    ]
    if not {name for name, _ in members} <= _LINEAR_METHODS:
        return False
    if any(module.children()) or not module.state_dict().keys() <= {"weight", "bias"}:
        return False
    forwards = [member for name, member in members if name == "forward"]
    return not forwards or (all(map(_reads_as_linear, forwards)) and _acts_as_linear(module))


def _reads_as_linear(forward: Any) -> bool:
    """A trial alone would pass a clamp that it does not reach, or a dropout that is off."""
    if not inspect.isfunction(forward) or len(inspect.signature(forward).parameters) != 2:
        return False
    constants = [each.argval for each in dis.get_instructions(forward) if "CONST" in each.opname]
    has_number = any(constant is not None for constant in constants)
    return set(forward.__code__.co_names) <= _LINEAR_WORDS and not has_number


@torch.no_grad()  # type: ignore[untyped-decorator]
def _acts_as_linear(module: nn.Linear) -> bool:
    if module.weight.is_meta:
        return False
    x = torch.randn(
        2, 3, module.in_features, generator=torch.Generator().manual_seed(0), device="cpu"
    )
    x = x.to(module.weight)
    y, expected = module.forward(x), nn.functional.linear(x, module.weight, module.bias).float()
    is_alike = isinstance(y, Tensor) and y.shape == expected.shape
    return is_alike and bool((y - expected).norm() <= 0.01 * expected.norm())


def _float_dtype(model: nn.Module, name: str) -> torch.dtype:
    """That of the layer's weight or, if a checkpoint made that int8, the one it would have had."""
    linear = model.get_submodule(name)
    if terms.is_wide(linear.weight):
        return linear.weight.dtype
    dtype = getattr(getattr(model, "config", None), "dtype", None) or linear.weight_scale.dtype
    overflows = set(name.split(".")) & set(getattr(model, "_keep_in_fp32_modules", None) or ())
    return torch.float32 if overflows and dtype == torch.float16 else dtype


def replace(model: nn.Module, names: list[str], make: Callable[[nn.Module], Layer]) -> None:
    """Put `make(layer)` under each name of one layer, with what else its model hung on it."""
    old = model.get_submodule(names[0])
    try:
        layer = make(old)
    except ArgumentError as error:
        raise ArgumentError(f"{names[0]}: {error}") from None
    if isinstance(layer, Int8Linear):
        layer.replaces = Replaced(names[0], _float_dtype(model, names[0]), is_conv1d(old))
    layer.train(old.training)
    for name, value in vars(old).items():
        is_setting = isinstance(value, int | float | str) and not hasattr(layer, name)
        # The hooks of a pruned or normalised layer compute its weight, which is now final.
        is_hooks = name in _HOOKS and ("weight" in old._parameters or not hasattr(old, "weight"))
        if is_hooks or (is_setting and not name.startswith(("_", "quantization"))):
            setattr(layer, name, value)
    if hasattr(old, "_hf_hook"):  # It brings the input to this layer's GPU.
        from accelerate.hooks import add_hook_to_module

        add_hook_to_module(layer, old._hf_hook)
    for name in names:
        model.set_submodule(name, layer)
