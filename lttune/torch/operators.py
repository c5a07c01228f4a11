"""The operators that stand for lttune's calls in a traced program."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_is_compiling, _is_tracing = torch.compiler.is_compiling, torch._C._is_tracing
_has_override = torch.overrides.has_torch_function_unary
_count_dispatch_modes = torch._C._len_torch_dispatch_stack
# torch.library.custom_op would add three layers of Python to each call of a compiled model.
_library = torch.library.Library("lttune", "FRAGMENT")


def is_traced(x: Tensor) -> Any:
    """The dispatcher would cost more than the launches, so only a tracer is shown an operator."""
    return _is_compiling() or _has_override(x) or _count_dispatch_modes() or _is_tracing()


def needs_gradient(*tensors: Tensor | None) -> bool:
    return bool(torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors))


def autocast(x: Tensor) -> Tensor:
    """x as PyTorch would give it to a float layer."""
    kind = x.device.type
    # PyTorch 2.11 cannot compile `is_autocast_available`.
    if kind in ("cuda", "cpu") and torch.is_autocast_enabled(kind):
        return x.to(torch.get_autocast_dtype(kind))
    return x


def operator(
    name: str, real: Callable[..., Tensor], fake: Callable[..., Tensor], schema: str = ""
) -> Any:
    """`real` changes none of its arguments, and is annotated unless it has a `schema`.

    `fake` gives its result's shape.
    """
    _library.define(name + (schema or torch.library.infer_schema(real, mutates_args=())))
    _library.impl(name, real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"lttune::{name}", fake, lib=_library)
    return getattr(torch.ops.lttune, name).default
