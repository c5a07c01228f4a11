"""The int8 linear layer."""

from abc import ABCMeta
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from lttune.core.layer import NO_PROLOGUE, Epilogue, Weight
from lttune.core.resources import FilePath
from lttune.core.scheme import WIDE_ROTATION, rotation_of
from lttune.errors import ArgumentError
from lttune.runtime import caches, choice, explaining
from lttune.torch import terms
from lttune.torch.eager import eager_linear
from lttune.torch.layers.module import Int8Module, parameters_of
from lttune.torch.linear import linear
from lttune.torch.weight import Int8Weight, held

_is_grad_enabled, _is_compiling = torch.is_grad_enabled, torch.compiler.is_compiling


class Dense(Int8Module):
    """A linear layer whose `weight` is an Int8Weight in this `ORDER`."""

    ORDER = "nk"

    def _hold(self, weight: Int8Weight, bias: Tensor | None) -> None:
        """`weight` is [N, K]."""
        Int8Module.__init__(self)
        self.out_features, self.in_features = weight.shape
        self.ORDER = self.ORDER  # A compiled model checks a class's attribute more slowly.
        self.weight = weight if self.ORDER == "nk" else weight.T
        if bias is not None:  # The float layer may live on, and be moved or changed.
            bias = nn.Parameter(bias.detach().clone(), bias.requires_grad)
        self.register_parameter("bias", bias)

    def forward(self, x: Tensor) -> Tensor:
        is_compiling = _is_compiling()
        # As attributes, they would cost a microsecond each.
        given = parameters_of(self) if is_compiling else self._parameters
        weight: Any = given.get("weight")
        is_int8 = getattr(weight, "order", "") == self.ORDER and "bias" in given
        if not is_int8 or (_is_grad_enabled() and self._parameters["weight"].requires_grad):
            # Its weights are lent, computed or trained.
            weight = self.weight.T if self.ORDER == "kn" else self.weight
            return functional.linear(x, weight, self.bias)
        if is_compiling:
            return linear(x, held(weight), NO_PROLOGUE, Epilogue(given["bias"]), self.cache)
        return eager_linear(x, weight.held, given["bias"], self.cache)

    def explain(self, m: int, dtype: Any = torch.bfloat16) -> choice.Choice:
        """Which plan this layer gets for `m` tokens, and why."""
        cache, share = caches.load_once(self.cache) if self.cache else None, self.weight.share
        n, k = (share.join.held.w if share else self.weight.qdata).shape
        with torch.cuda.device(self.weight.get_device()):
            return explaining.explain(m, k, n, out_dtype=dtype, cache=cache, **self._problem)

    @property
    def _problem(self) -> dict[str, Any]:
        """What `lttune.tune` and `explain` must be told besides the sizes."""
        if self.weight.qdata.dtype == torch.int8:
            return {"op": "gemm_dequant", "constant_weights": True}
        form = {"dtype": "fp8", "scales": "row", "bias": self.bias is not None}
        return form | {"op": "gemm", "constant_weights": True}

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        schemes = (weight.held.scheme._asdict() for weight in self.int8_weights().values())
        unusual = "".join(f", {name}={on}" for each in schemes for name, on in each.items() if on)
        return f"{sizes}, bias={self.bias is not None}{unusual}"


class Int8Linear(Dense, nn.Linear, metaclass=ABCMeta):  # type: ignore[misc]
    """An nn.Linear that quantises x, and multiplies it in int8.

    `weight` is int8 [N, K] and `weight_scale` holds 1 or N values. The layer's own `weight` shows
    their product as floats, and keeps them as `weight.qdata` and `weight.scale`. x is float16,
    bfloat16 or float32 [..., K], and y has its dtype. `cache` names a file of tuned plans; without
    it, LTTUNE_CACHE does.

    Each token gets a scale of its own, or with `per_tensor` all get one, and with `asymmetric` a
    zero point too. One `input_scale`, and perhaps an `input_zero_point`, fix them beforehand.
    `rotate` is the one with which `lttune.quantize` made the weights.
    """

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
        rotate: bool | int = False,
    ) -> None:
        if getattr(weight, "dtype", None) not in terms.EIGHT_BITS or weight.dim() != 2:
            remedy = "use from_linear, or another layer's weight.qdata"
            raise ArgumentError(f"weight must be an int8 [N, K] tensor; else {remedy}")
        inputs = input_scale, input_zero_point, per_tensor, rotation_of(rotate)
        dtype = bias.dtype if isinstance(bias, Tensor) and terms.is_wide(bias) else None
        own = Int8Weight.of(Weight(weight, weight_scale, None, *inputs), dtype, asymmetric)
        if bias is not None:
            bias = terms.vector("bias", bias, weight, weight.shape[:1]).to(own.dtype)
        self._hold(own, bias)
        self.cache = cache  # type: ignore[assignment]

    @classmethod
    def from_linear(
        cls, linear: nn.Linear, *, cache: FilePath | None = None, rotate: bool | int = True
    ) -> "Int8Linear":
        """Rotate and quantise each output channel, on whichever device the layer is."""
        if not terms.is_wide(linear.weight):
            raise ArgumentError(f"the layer's weight is {linear.weight.dtype}; call convert on it")
        given = Weight(linear.weight, None, rotation=rotation_of(rotate, WIDE_ROTATION))
        layer = cls.__new__(cls)
        layer._hold(Int8Weight.of(given), linear.bias)
        layer.cache = cache  # type: ignore[assignment]
        return layer


Fp8Linear = Int8Linear  # Pickled models name it.
