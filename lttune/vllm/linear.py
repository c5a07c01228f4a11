"""vLLM's linear layers, in int8."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from vllm.model_executor.layers.linear import (
    LinearMethodBase,
    register_weight_loader_v2_supported_method,
)

from lttune.core.layer import Epilogue, Prologue, Weight
from lttune.torch.linear import linear
from lttune.vllm.method import HELD, Int8Method
from lttune.vllm.products import Product

# vLLM changes weights only between a model's steps.
_PROLOGUE = Prologue(constant_weights=True)


@register_weight_loader_v2_supported_method
class LttuneLinearMethod(Int8Method, LinearMethodBase):  # type: ignore[misc]  # vLLM is untyped.
    stems = ("",)

    def widths(self, layer: Any, stem: str) -> Sequence[int]:
        return list(layer.logical_widths)

    def is_split_along_k(self, layer: Any, stem: str) -> bool:
        return bool(layer.weight.shape[1] < getattr(layer, "input_size", 0))

    def product(self, layer: Any, k: int, n: int) -> Product:
        return Product(k, n)

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        arrays = {field: getattr(layer, name) for field, name in HELD.items()}
        weight = Weight(**arrays, rotation=self.rotation)
        return linear(x, weight, _PROLOGUE, Epilogue(bias), layer.lttune_cache)
