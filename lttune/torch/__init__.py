"""Int8 linear layers for PyTorch inference, with per-token and per-channel scales.

model = lttune.torch.convert(model)
lttune.torch.tune(model, "cache.csv")
"""

import os
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import Any

from lttune.cache.lookup import Cache
from lttune.errors import ArgumentError, SetupError
from lttune.runtime import caches, choice, explaining
from lttune.runtime.calls import gemm_dequant, quantize
from lttune.tuning import api
from lttune.workloads.grids import paddle_ms

try:
    import torch
    from torch import Tensor, nn
except ImportError as error:
    raise SetupError("lttune.torch needs PyTorch; install it, or lttune's torch extra") from error

from lttune.torch import plain

__all__ = ["Int8Linear", "convert", "tune", "warm_up"]

_FilePath = str | os.PathLike[str]
_HEAD_NAMES = ("lm_head", "head", "output", "classifier")


def _linear(x: Tensor, weight: Tensor, scale: Tensor, bias: Tensor | None, cache: str) -> Tensor:
    if x.is_cpu and weight.is_cpu:
        return plain.linear(x, weight, scale, bias)
    rows = x.reshape(-1, x.shape[-1]) if x.dim() != 2 else x
    values, x_scale = quantize(rows if rows.stride(1) == 1 else rows.contiguous())
    # The kernel just before is always `quantize`, which starts after any write of the weights.
    y = gemm_dequant(
        values,
        weight,
        scale,
        x_scale=x_scale,
        bias=bias,
        out_dtype=x.dtype,
        constant_weights=True,
        cache=caches.load_once(cache) if cache else None,
    )
    return y.view(*x.shape[:-1], len(weight)) if x.dim() != 2 else y


def _fake_linear(x: Tensor, weight: Tensor, *_: Any) -> Tensor:
    return x.new_empty(*x.shape[:-1], weight.shape[0])


_linear_op = torch.library.custom_op("lttune::int8_linear", _linear, mutates_args=())
_linear_op.register_fake(_fake_linear)


def _terms(name: str, given: Tensor, weight: Tensor) -> Tensor:
    """One float32 for each channel, from one value, a vector or a column."""
    terms = torch.as_tensor(given, dtype=torch.float32, device=weight.device).detach().squeeze()
    if terms.shape not in ((), weight.shape[:1]):
        raise ArgumentError(f"{name} must hold 1 or {len(weight)} values, not {list(terms.shape)}")
    return terms.expand(len(weight)).contiguous()


class Int8Linear(nn.Module):  # type: ignore[misc]  # PyTorch is optional, so untyped here.
    """y = x @ (weight * weight_scale[:, None]).T + bias, with x quantised per token.

    `weight` is int8 [N, K]; `weight_scale` holds 1 or N values. x is float16, bfloat16 or float32
    [..., K], and y has its dtype and no gradient. `cache` names a file of tuned plans; without
    it, LTTUNE_CACHE does.
    """

    def __init__(
        self,
        weight: Tensor,
        weight_scale: Tensor,
        bias: Tensor | None = None,
        *,
        cache: _FilePath | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(weight, Tensor) or weight.dtype != torch.int8 or weight.dim() != 2:
            raise ArgumentError("weight must be an int8 [N, K] tensor; else use from_linear")
        self.out_features, self.in_features = weight.shape
        self.cache = cache and str(Path(cache).absolute())
        self.register_buffer("weight", weight.detach().contiguous())
        self.register_buffer("weight_scale", _terms("weight_scale", weight_scale, weight))
        self.register_buffer("bias", None if bias is None else _terms("bias", bias, weight))

    @classmethod
    def from_linear(cls, linear: nn.Linear, *, cache: _FilePath | None = None) -> "Int8Linear":
        """Quantise each output channel symmetrically, on whichever device the layer is."""
        weight = linear.weight.detach().float()
        scale = weight.abs().amax(dim=1, keepdim=True) / 127
        values = (weight / scale).nan_to_num(0).round().clamp(-127, 127).to(torch.int8)
        return cls(values, scale, linear.bias, cache=cache)

    def forward(self, x: Tensor) -> Tensor:
        terms = self.weight, self.weight_scale, self.bias, os.fspath(self.cache or "")
        if torch.compiler.is_compiling():
            return _linear_op(x.detach(), *terms)
        return _linear(x, *terms)  # The dispatcher would cost more than the launches.

    def explain(self, m: int, dtype: Any = torch.bfloat16) -> choice.Choice:
        """Which plan this layer gets for `m` tokens, and why."""
        cache = caches.load_once(os.fspath(self.cache)) if self.cache else None
        with torch.cuda.device(self.weight.device):
            shape = m, self.in_features, self.out_features
            return explaining.explain(*shape, out_dtype=dtype, constant_weights=True, cache=cache)

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, bias={self.bias is not None}"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """`model.half()` and its like move the scales and bias, but never round them."""

        def keeping_dtype(tensor: Tensor) -> Tensor:
            changed = fn(tensor)
            return changed if changed.dtype == tensor.dtype else tensor.to(changed.device)

        return super()._apply(keeping_dtype, recurse)


def convert(
    model: nn.Module,
    *,
    head: bool = False,
    skip: Collection[str] = (),
    cache: _FilePath | None = None,
) -> nn.Module:
    """Replace each nn.Linear of `model` with an Int8Linear, in place, and return the model.

    The output head stays unless `head` is true: the model's `get_output_embeddings()`, or its own
    child named lm_head, head, output or classifier. So do the layers in `skip`, given by their
    full name or its last part, and subclasses of nn.Linear, whose owners may read their weights.
    """
    if type(model) is nn.Linear:
        return Int8Linear.from_linear(model, cache=cache)
    skipped = {skip} if isinstance(skip, str) else set(skip)
    heads = [getattr(model, name, None) for name in _HEAD_NAMES]
    heads += [model.get_output_embeddings()] if hasattr(model, "get_output_embeddings") else []
    places: dict[nn.Module, list[str]] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        stays = {name, name.rpartition(".")[2]} & skipped or (not head and module in heads)
        if type(module) is nn.Linear and not stays:
            places.setdefault(module, []).append(name)
    # One at a time, so that each layer's old weights are freed before the next is made.
    while places:
        linear, names = places.popitem()
        layer = Int8Linear.from_linear(linear, cache=cache)
        for name in names:
            model.set_submodule(name, layer)
    return model


def _layers(model: nn.Module) -> list[Int8Linear]:
    if not (layers := [module for module in model.modules() if isinstance(module, Int8Linear)]):
        raise ArgumentError("model has no Int8Linear layer; call lttune.torch.convert first")
    return layers


def _activation_dtype(model: nn.Module) -> Any:
    return next((p.dtype for p in model.parameters() if p.is_floating_point()), torch.bfloat16)


def tune(
    model: nn.Module, path: _FilePath, *, m: Iterable[int] | None = None, dtype: Any = None
) -> Cache:
    """Tune a converted model's layers on the current GPU into `path`, and make them use it.

    `m` lists the token counts, by default 37 from 1 to 32768; those in `path` are skipped.
    `dtype` is that of the activations, by default that of the model's parameters.
    """
    layers, ms = _layers(model), paddle_ms() if m is None else list(m)
    sizes = {(layer.in_features, layer.out_features) for layer in layers}
    cache = api.tune(
        [(tokens, k, n) for k, n in sizes for tokens in ms],
        path=path,
        op="gemm_dequant",
        out_dtype=dtype or _activation_dtype(model),
        constant_weights=True,
    )
    caches.load_once.cache_clear()
    for layer in layers:
        layer.cache = str(Path(path).absolute())
    return cache


def warm_up(model: nn.Module, m: Iterable[int], *, dtype: Any = None) -> None:
    """Compile and load the kernels for these token counts now, and not at their first use."""
    dtype, ms = dtype or _activation_dtype(model), list(m)
    kinds = {(each.weight.shape, each.weight.device, each.cache): each for each in _layers(model)}
    for layer in kinds.values():
        for tokens in ms:
            layer(layer.weight.new_zeros((tokens, layer.in_features), dtype=dtype))
