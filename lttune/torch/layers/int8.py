"""The int8 linear layer."""

import os
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from lttune.core.resources import FilePath, cache_path
from lttune.core.scheme import MAX_ZERO_POINT_K, Scheme, padded_length
from lttune.errors import ArgumentError
from lttune.runtime import caches, choice, explaining
from lttune.torch.layers import callers, owners, terms
from lttune.torch.layers.experts import Int8Experts
from lttune.torch.linear import int8_linear, padded

_TERMS = ("weight", "weight_scale", "bias", "input_scale", "input_zero_point")


class Int8Linear(nn.Module):  # type: ignore[misc]  # PyTorch is optional, so untyped here.
    """y = x @ (weight * weight_scale[:, None]).T + bias, with x quantised to int8.

    `weight` is int8 [N, K]; `weight_scale` holds 1 or N values. x is float16, bfloat16 or float32
    [..., K], and y has its dtype and no gradient. `cache` names a file of tuned plans; without
    it, LTTUNE_CACHE does.

    Each token gets a scale of its own, or with `per_tensor` all get one, and with `asymmetric` a
    zero point too. One `input_scale`, and perhaps an `input_zero_point`, fix them beforehand.
    `rotate` is for weights that `from_linear` has rotated.
    """

    weight_dtype = torch.int8
    # Defaults on the class also serve layers that were pickled before these existed.
    per_tensor = False
    rotate = False
    replaces: owners.Replaced | None = None
    joined_features: int | None = None  # The N of the one GEMM that it shares with its siblings.

    def __init__(
        self,
        weight: Tensor,
        weight_scale: Tensor,
        bias: Tensor | None = None,
        *,
        cache: FilePath | None = None,
        input_scale: Tensor | float | None = None,
        input_zero_point: Tensor | int | None = None,
        per_tensor: bool = False,
        asymmetric: bool = False,
        rotate: bool = False,
    ) -> None:
        super().__init__()
        if not isinstance(weight, Tensor) or weight.dtype != self.weight_dtype or weight.dim() != 2:
            raise ArgumentError("weight must be an int8 [N, K] tensor; else use from_linear")
        self.out_features, self.in_features = weight.shape
        if input_scale is None and input_zero_point is not None:
            raise ArgumentError("input_zero_point needs input_scale; else pass asymmetric=True")
        if input_scale is not None and input_zero_point is None and asymmetric:
            raise ArgumentError("an asymmetric layer with input_scale needs input_zero_point")
        self.cache = cache and str(cache_path(cache).absolute())
        self.per_tensor, self.rotate = bool(per_tensor) and input_scale is None, bool(rotate)
        self._declare_buffers()
        given = weight, weight_scale, bias, input_scale, input_zero_point
        for name, value in zip(_TERMS, given, strict=True):
            setattr(self, name, value)
        if asymmetric:
            self._make_asymmetric()
        if rotate:  # Marks the state_dict, whose weights would be noise to any other layer.
            self._buffers["rotation_block"] = terms.rotation_mark(weight)

    @classmethod
    def from_linear(
        cls, linear: nn.Linear, *, cache: FilePath | None = None, rotate: bool = False
    ) -> "Int8Linear":
        """Quantise each output channel symmetrically, on whichever device the layer is."""
        if not linear.weight.is_floating_point():
            raise ArgumentError(f"the layer's weight is {linear.weight.dtype}; call convert on it")
        return cls(*terms.quantized(linear.weight, rotate), linear.bias, cache=cache, rotate=rotate)

    def forward(self, x: Tensor) -> Tensor:
        held = self._buffers  # As attributes, they would cost a microsecond each.
        return int8_linear(
            x,
            held["weight"],
            held["weight_scale"],
            held["bias"],
            os.fspath(self.cache or ""),
            held["input_scale"],
            held["input_zero_point"],
            held["w_sums"],
            self.per_tensor,
            self.rotate,
        )

    # The weight is int8 [N, K], but model code that was written for the float layer reads floats.
    weight = property(lambda self: owners.read(self, "weight"))
    weight_scale = property(lambda self: owners.read(self, "weight_scale"))
    bias = property(lambda self: owners.read(self, "bias"))

    @property
    def scheme(self) -> Scheme:
        static, asymmetric = (self._buffers[name] is not None for name in ("input_scale", "w_sums"))
        return Scheme(
            static, self.per_tensor, asymmetric, self.rotate, self.weight_dtype != torch.int8
        )

    def explain(self, m: int, dtype: Any = torch.bfloat16) -> choice.Choice:
        """Which plan this layer gets for `m` tokens, and why."""
        cache = caches.load_once(os.fspath(self.cache)) if self.cache else None
        with torch.cuda.device(self._buffers["weight"].get_device()):
            shape = m, self.in_features, self.joined_features or self.out_features
            return explaining.explain(*shape, out_dtype=dtype, cache=cache, **self._problem)

    @property
    def _problem(self) -> dict[str, Any]:
        """What `lttune.tune` and `explain` must be told besides the sizes."""
        return {"op": "gemm_dequant", "constant_weights": True}

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        unusual = "".join(f", {name}=True" for name, on in self.scheme._asdict().items() if on)
        return f"{sizes}, bias={self._buffers['bias'] is not None}{unusual}"

    def _declare_buffers(self) -> None:
        for name in (*_TERMS, "rotation_block", "w_sums"):
            self._buffers.setdefault(name, None)
        self._non_persistent_buffers_set.add("w_sums")

    def __setattr__(self, name: str, value: Any) -> None:
        """However a term arrives, it is held in the one form that the kernels read."""
        if name == "weight":
            self._set_weight(value)
        elif name in _TERMS:
            self._buffers[name] = terms.checked(name, value, self._buffers["weight"])
            if name == "input_zero_point" and value is not None:
                self._make_asymmetric()
        else:
            super().__setattr__(name, value)

    def _make_asymmetric(self) -> None:
        if self.in_features > MAX_ZERO_POINT_K:
            limit = f"K of at most {MAX_ZERO_POINT_K}, not {self.in_features}"
            raise ArgumentError(f"asymmetric activations need {limit}, or int32 sums overflow")
        self._buffers["w_sums"] = terms.row_sums(self._buffers["weight"])

    def _set_weight(self, weight: Tensor) -> None:
        held, shape = self._buffers, [self.out_features, self.in_features]
        if terms.is_wide(weight) and list(weight.shape) == shape:
            weight, held["weight_scale"] = terms.quantized(weight, self.rotate, self.weight_dtype)
        if weight.dtype != self.weight_dtype or list(weight.shape) != shape:
            raise ArgumentError(f"weight must be {shape}, of {self.scheme.dtype} or floats")
        held["weight"] = padded(weight.detach())
        if held["w_sums"] is not None:
            held["w_sums"] = terms.row_sums(weight)

    def _pad(self) -> None:
        weight = self._buffers["weight"]
        if weight.stride() != (padded_length(self.in_features), 1):
            self._buffers["weight"] = padded(weight)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """`model.half()` and its like move the scales and bias, but never round them."""
        if self.replaces:
            sample = self._buffers["weight"].new_empty(0, dtype=self.replaces.dtype)
            self.replaces = self.replaces._replace(dtype=fn(sample).dtype)
        super()._apply(terms.keeping_dtype(fn), recurse)
        self._pad()
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._declare_buffers()
        self._pad()

    def _save_to_state_dict(self, state: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        callers.refuse_save_pretrained(f"{prefix}weight")
        super()._save_to_state_dict(state, prefix, keep_vars)
        if keep_vars:  # Tracers ask for the very tensors that `forward` reads.
            return
        state[f"{prefix}weight"] = state[f"{prefix}weight"].contiguous()
        for key in state.keys() & {f"{prefix}input_scale", f"{prefix}input_zero_point"}:
            state[key] = state[key].clone()  # Fused siblings share them, which safetensors refuses.

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        held = self._buffers
        stored = {name: state[prefix + name] for name in held if prefix + name in state}
        try:
            stored = terms.loadable(stored, self)
        except ArgumentError as error:
            raise ArgumentError(f"cannot load {prefix[:-1] or 'the layer'}: {error}") from None
        for name in ("input_scale", "input_zero_point"):
            if name in stored and self.joined_features and held[name] is not None:
                held[name] = held[name].clone()  # The siblings may be given other values.
        state.update({prefix + name: value for name, value in stored.items()})
        super()._load_from_state_dict(state, prefix, *rest)
        if held["w_sums"] is not None:
            held["w_sums"].copy_(terms.row_sums(held["weight"]))


class Fp8Linear(Int8Linear):
    """The same layer with e4m3 weights and activations, for checkpoints that have those."""

    weight_dtype = torch.float8_e4m3fn

    @property
    def _problem(self) -> dict[str, Any]:
        form = {"dtype": "fp8", "scales": "row", "bias": self._buffers["bias"] is not None}
        return form | {"op": "gemm", "constant_weights": True}


Layer = Int8Linear | Int8Experts


def layers_of(model: nn.Module) -> dict[str, Layer]:
    found = {name: each for name, each in model.named_modules() if isinstance(each, Layer)}
    if not found:
        raise ArgumentError("model has no Int8Linear layer; call lttune.torch.convert first")
    return found


def use_cache(model: nn.Module, path: FilePath | None) -> None:
    for module in model.modules():
        if path and isinstance(module, Layer):
            module.cache = str(cache_path(path).absolute())
