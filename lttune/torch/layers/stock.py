"""Whether a module is a class that we know, and still computes what its library wrote."""

from typing import Any

from torch import nn

_LIBRARIES = ("torch", "transformers", "kernels")  # The last decorates transformers' classes.
_GATES = {"SiLU": "silu", "SiLUActivation": "silu", "GELUActivation": "gelu"}
_GATES |= dict.fromkeys(("GELUTanh", "NewGELUActivation"), "gelu_tanh")


def stock_name(kind: type) -> str:
    """The name of a class of PyTorch's or transformers'. Empty if it is another, or is patched."""
    homes, function = [kind.__module__], getattr(kind, "forward", None)
    while function is not None:  # A patch may pass for the function that it wraps.
        homes.append(getattr(function, "__globals__", {}).get("__name__", ""))
        function = getattr(function, "__wrapped__", None)
    return kind.__name__ if all(home.partition(".")[0] in _LIBRARIES for home in homes) else ""


def is_watched(module: nn.Module) -> Any:
    """Whether a hook or a patch sees its calls."""
    return module._forward_hooks or module._forward_pre_hooks or "forward" in module.__dict__


def gate_of(activation: Any) -> str:
    """The gate that an activation is, or nothing."""
    is_plain = isinstance(activation, nn.Module) and not is_watched(activation)
    return _GATES.get(stock_name(type(activation)), "") if is_plain else ""
