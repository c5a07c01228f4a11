"""Whether a module is a class that we know, and still computes what its library wrote."""

from typing import Any

from torch import nn

_LIBRARIES = ("torch", "transformers", "kernels")  # The last decorates transformers' classes.
_GATES = {"SiLU": "silu", "SiLUActivation": "silu", "GELUActivation": "gelu"}
_GATES |= dict.fromkeys(("GELUTanh", "NewGELUActivation"), "gelu_tanh")
_stock: dict[type, Any] = {}  # The `forward` of each class that was found to be its library's.


def stock_name(kind: Any) -> str:
    """The name of a class of PyTorch's or transformers'. Empty if it is another, or is patched."""
    if _stock.get(kind) is not (forward := kind.forward):
        homes, function = [kind.__module__], forward
        while function is not None:  # A patch may pass for the function that it wraps.
            homes.append(getattr(function, "__globals__", {}).get("__name__", ""))
            function = getattr(function, "__wrapped__", None)
        if not all(home.partition(".")[0] in _LIBRARIES for home in homes):
            return ""
        _stock[kind] = forward
    return kind.__name__  # type: ignore[no-any-return]


def is_watched(module: nn.Module) -> Any:
    """Whether a hook or a patch sees its calls."""
    own = module.__dict__
    return own["_forward_hooks"] or own["_forward_pre_hooks"] or "forward" in own


def gate_of(activation: Any) -> str:
    """The gate that an activation is, or nothing."""
    is_plain = isinstance(activation, nn.Module) and not is_watched(activation)
    return _GATES.get(stock_name(type(activation)), "") if is_plain else ""
