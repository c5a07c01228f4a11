"""Which of a model's small modules compute what our kernels can."""

import inspect
from typing import Any

import torch
from torch import nn

from lttune.torch import plain

_ACTIVATION_MODULES = ("torch.nn.modules.activation", "transformers.activations")
# All that the `forward` of an RMSNorm may mention.
_NORM_WORDS = {"torch", "dtype", "to", "float", "float32", "type_as", "pow", "mean", "rsqrt"}
_NORM_WORDS |= {"weight", "eps", "variance_epsilon"}


def is_watched(module: nn.Module) -> bool:
    """Whether hooks or a patch would be lost if it were no longer called."""
    return bool(module._forward_hooks or module._forward_pre_hooks or "forward" in module.__dict__)


def is_activation(module: Any) -> bool:
    return type(module).__module__ in _ACTIVATION_MODULES


def gate_of(module: Any) -> str:
    """The gate that an activation is, or nothing. The trial's range is past any that clips."""
    if not is_activation(module) or is_watched(module) or module.state_dict():
        return ""
    sizes = torch.logspace(-2, 4, 64, device="cpu", dtype=torch.float32)
    x = torch.cat((sizes, -sizes))
    y = module.forward(x.clone())
    same = (
        g
        for g, f in plain.ACTIVATIONS.items()
        if y.shape == x.shape and torch.allclose(y, f(x), 1e-5, 1e-6)
    )
    return next(same, "")


def norm_eps(module: nn.Module) -> Any:
    if hasattr(module, "variance_epsilon"):
        return module.variance_epsilon
    return getattr(module, "eps", None)


@torch.no_grad()  # type: ignore[untyped-decorator]
def is_rms_norm(module: nn.Module) -> bool:
    """Whether it reads as one, and acts as one with other weights, on large and tiny inputs."""
    forward, eps = type(module).forward, norm_eps(module)
    if list(module._parameters) != ["weight"] or module._buffers or module._modules:
        return False
    if not isinstance(eps, float) or not 0 < eps < 1 or is_watched(module):
        return False
    reads_well = inspect.isfunction(forward) and forward.__code__.co_argcount == 2
    reads_well = reads_well and set(forward.__code__.co_names) <= _NORM_WORDS
    if not (reads_well or type(module) is nn.RMSNorm) or getattr(module.weight, "ndim", 0) != 1:
        return False
    seeded, k = torch.Generator().manual_seed(0), len(module.weight)
    weight, *rows = torch.randn(3, k, generator=seeded, device="cpu", dtype=torch.float32)
    x = torch.stack((rows[0] + 1, rows[1] * eps**0.5))[None]
    y = torch.func.functional_call(module, {"weight": weight}, x)
    return bool(torch.allclose(y, nn.functional.rms_norm(x, (k,), weight, eps), 1e-4, 1e-6))
