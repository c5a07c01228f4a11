"""The int8 linear function, and the operator that stands for it in a traced program."""

import importlib
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from lttune.core.call import Operands
from lttune.core.layer import FIELDS, NO_EPILOGUE, NO_PROLOGUE, Epilogue, Prologue, Weight, parts_of
from lttune.core.scheme import quantized_length
from lttune.cuda.arrays import kind_of
from lttune.runtime.linear import linear as linear_on_gpu
from lttune.runtime.linear import linear_by_key
from lttune.torch import plain
from lttune.torch.operators import autocast, is_traced, needs_gradient, operator

KIND = kind_of(Tensor)
_is_grad_enabled, _is_autocast = torch.is_grad_enabled, torch._C._is_any_autocast_enabled


def linear(
    x: Tensor,
    weight: Weight,
    prologue: Prologue = NO_PROLOGUE,
    epilogue: Epilogue = NO_EPILOGUE,
    cache: str = "",
) -> Any:
    """Quantise x [..., K], multiply it by the weight, and return x's dtype, or autocast's.

    `cache` names a file, or is empty. What the prologue keeps is returned after the result. Only a
    call with no more than a bias has a gradient.
    """
    if _is_autocast():
        x = autocast(x)
    if (bias := epilogue.bias) is not None and bias.dtype not in (x.dtype, torch.float32):
        epilogue = epilogue._replace(bias=(bias := bias.float()))
    if is_traced(x) or (_is_grad_enabled() and needs_gradient(x, bias)):
        op, arguments = operator_call(x, cache, weight, prologue, epilogue)
        return op(*arguments)
    if x.is_cpu and weight.w.is_cpu:
        return plain.linear(x, weight, prologue, epilogue)
    return linear_on_gpu(KIND, x, weight, prologue, epilogue, cache)


def operator_call(x: Any, cache: str, *parts: Any) -> tuple[Any, tuple[Any, ...]]:
    """The operator for a weight, a prologue and an epilogue, and its arguments."""
    weight, prologue, epilogue = parts
    op = LINEAR_AND_MORE if prologue.returns_floats or prologue.keeps_quantized else LINEAR
    return op, (x, cache, *weight, *prologue, *epilogue)


def named_arguments(arguments: tuple[Any, ...]) -> tuple[Any, str, Weight, Prologue, Epilogue]:
    """The inverse of `operator_call`."""
    return arguments[0], arguments[1], *parts_of(arguments[2:])


def _real(x: Tensor, cache: str, *values: Any) -> Any:
    if x.is_cpu and values[0].is_cpu:
        return plain.linear(x, *parts_of(values))
    return linear_on_gpu(KIND, x, *parts_of(values), cache)


def run_compiled(key: Hashable, x: Tensor, cache: str, *values: Any) -> Any:
    """The operator, for code whose compiler has put all but the addresses into `key`."""
    return _real(x, cache, *values) if x.is_cpu else linear_by_key(KIND, key, x, cache, values)


def _fake(x: Tensor, _cache: str, *values: Any) -> Any:
    """Every tracer comes here. So Inductor has our pass in time, and no eager program loads it."""
    if torch.__version__ >= "2.11":
        importlib.import_module("lttune.torch.graph.inductor").install()
    weight, prologue, epilogue = parts_of(values)
    y = x.new_empty(*x.shape[:-1], weight.w.shape[0] // (2 if epilogue.gate else 1))
    more = [x.new_empty(x.shape)] if prologue.returns_floats else []
    if prologue.keeps_quantized:
        more.append(x.new_empty(*x.shape[:-1], quantized_length(x.shape[-1]), dtype=torch.int8))
    return [y, *more] if more else y


def _of_x(of_y: Tensor, w: Tensor, w_scale: Tensor, rotation: int) -> Tensor:
    """Rotating the product back costs far less than rotating the weight back."""
    of_rotated = of_y @ (w.float() * w_scale[:, None]).to(of_y.dtype)
    return plain.rotated(of_rotated, rotation, back=True).to(of_y.dtype)


def _keep(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.weight, prologue, epilogue = parts_of(tuple(inputs[2:]))
    assert prologue.only_quantizes, "no gradient"
    assert epilogue._replace(bias=None) == NO_EPILOGUE, "no gradient"
    ctx.has_bias = epilogue.bias is not None


def _backward(ctx: Any, of_y: Tensor) -> tuple[Tensor | None, ...]:
    """As for the float layer with the dequantised weight."""
    of_x = _of_x_op(of_y, ctx.weight.w, ctx.weight.w_scale, ctx.weight.rotation)
    of_bias = of_y[None].flatten(0, -2).sum(0) if ctx.has_bias else None
    return of_x, None, *(of_bias if name == "bias" else None for name in FIELDS)


_DEFAULTS = Weight._field_defaults | Prologue._field_defaults | Epilogue._field_defaults
_TYPES = ("Tensor?" if n in Operands._fields else type(_DEFAULTS[n]).__name__ for n in FIELDS)
_ARGUMENTS = f"(Tensor x, str cache, {', '.join(map('{} {}'.format, _TYPES, FIELDS))})"
LINEAR = operator("int8_linear", _real, _fake, f"{_ARGUMENTS} -> Tensor")
LINEAR_AND_MORE = operator("int8_linear_and_more", _real, _fake, f"{_ARGUMENTS} -> Tensor[]")
_of_x_op = operator("of_x", _of_x, lambda y, w, *_: y.new_empty(*y.shape[:-1], w.shape[1]))
torch.library.register_autograd(LINEAR, _backward, setup_context=_keep)
