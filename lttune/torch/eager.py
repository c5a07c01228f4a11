"""The short way for an eager layer's call, once one like it has been made.

An eager model's speed is the host's. Between the model's other calls the host's caches are cold,
so every Python function and every attribute of a tensor costs about half a microsecond. Here one
guard of Dynamo's stands for most of them. It compares the tensors' types, layouts and
`requires_grad`, and their dispatch keys, which show autocast, dispatch modes and the JIT's tracer.
"""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from lttune.core.call import Operands
from lttune.core.layer import NO_PROLOGUE, Epilogue, KeptWeight
from lttune.core.untracked import Untracked
from lttune.runtime.caches import CacheInUse, cache_in_use, kept_until_reload
from lttune.runtime.launching import launch
from lttune.runtime.linear import look_up
from lttune.runtime.ready import Ready
from lttune.torch import linear as general
from lttune.torch.operators import is_traced

_X, _W, _OUT, _W_SCALE, _BIAS = map(Operands._fields.index, ("x", "w", "out", "w_scale", "bias"))
_address, _has_override = Tensor.data_ptr, torch.overrides.has_torch_function_unary
_is_grad_enabled = torch.is_grad_enabled


class _Known(Untracked):
    fits: Callable[..., bool]  # It takes x, and the bias if there is one.
    takes_gradient: bool
    ready: Ready
    output: tuple[Any, ...]


class _Last(Untracked):
    known: _Known | None = None


@kept_until_reload
def _last(_in_use: CacheInUse, _form: Hashable, _elements: int, _has_bias: bool) -> _Last:
    """Layers whose weights have one form share it."""
    return _Last()


def eager_linear(x: Tensor, weight: KeptWeight, bias: Tensor | None, cache: str) -> Any:
    """`linear` with no more than a bias, where no compiler is at work."""
    if (description := weight.description) and type(x) is Tensor and not _has_override(x):
        (form, at), kind = description, general.KIND
        last = _last(in_use := cache or cache_in_use(None), form, x.numel(), bias is not None)
        if at[_W] != _address(weight[0]) or at[_W_SCALE] != _address(weight[1]):
            pass  # Its memory was exchanged behind its back, so it is described anew.
        elif not (
            (known := last.known) and (known.fits(x) if bias is None else known.fits(x, bias))
        ):
            last.known = _learned(x, weight, bias, in_use)
        elif not (known.takes_gradient and _is_grad_enabled()):
            at = at.copy()
            at[_X], at[_BIAS] = _address(x), 0 if bias is None else _address(bias)
            if not at[_X] % 16 and kind.is_current(known.ready.gpu.index):
                at[_OUT] = _address(y := kind.empty(*known.output))
                launch(kind, known.ready, at)
                return y
    return general.linear(x, weight, NO_PROLOGUE, Epilogue(bias), cache)


def _learned(
    x: Tensor, weight: KeptWeight, bias: Tensor | None, in_use: CacheInUse
) -> _Known | None:
    """None unless `linear` hands this call to the runtime as it is, and x is aligned."""
    given = [x] if bias is None else [x, bias]
    is_plain = x.is_cuda and not is_traced(x) and not torch._C._is_any_autocast_enabled()
    if not is_plain or _address(x) % 16 or given[-1].dtype not in (x.dtype, torch.float32):
        return None
    prepared, _ = look_up(general.KIND, x, weight, NO_PROLOGUE, Epilogue(bias), in_use)
    if prepared is None:
        return None
    guard = torch._C._dynamo.guards.TensorGuards(
        *given, dynamic_dims_sizes=None, dynamic_dims_strides=None
    )
    return _Known(guard.check, any(tensor.requires_grad for tensor in given), *prepared[:2])
