"""What our methods for linear layers and for experts share: getting from stored weights to int8.

The `stock` method, which the checkpoint would have had without us, makes the parameters that vLLM
loads. Once a layer is whole, ours take their place.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.fused_moe import UnquantizedFusedMoEMethod
from vllm.model_executor.layers.linear import UnquantizedLinearMethod
from vllm.model_executor.model_loader.reload.layerwise import initialize_online_processing

from lttune.core.layer import Weight
from lttune.core.scheme import WIDE_ROTATION
from lttune.errors import ArgumentError, FileError
from lttune.torch import terms
from lttune.torch.weight import Int8Weight
from lttune.vllm.products import Product

FLOAT_METHODS = UnquantizedLinearMethod, UnquantizedFusedMoEMethod
# The names of a layer's parameters, by the fields of Weight.
HELD = {"w": "weight", "w_scale": "weight_scale", "w_sums": "weight_sums"}
HELD |= {"x_scale": "input_scale", "x_zero_point": "input_zero_point"}
_STORED = {*HELD.values(), "weight_scale_inv", "input_scale_ub", "azp_adj"}
_IS_DONE = "_already_called_process_weights_after_loading"  # vLLM removes it for a reload.
# With these, a stock method asks the model for an input that is fp8 already.
_INPUT_KEYS = ("input_quant_key", "_input_quant_key")


class Int8Method(ABC):
    """Weights with a `stored_rotation`, even 0, are int8 and run as they are."""

    stems: Sequence[str]  # What the names of each matrix's parameters begin with.

    def __init__(self, stock: Any, stored_rotation: int | None) -> None:
        self.stock, self._is_stored = stock, stored_rotation is not None
        self.rotation = WIDE_ROTATION if stored_rotation is None else stored_rotation
        # Floats take no memory until their layer is loaded, so the model need only fit as int8.
        self.uses_meta_device = isinstance(stock, FLOAT_METHODS)

    @abstractmethod
    def widths(self, layer: Any, stem: str) -> Sequence[int]:
        """The rows of each of the stored matrices that vLLM has joined into this one."""

    @abstractmethod
    def is_split_along_k(self, layer: Any, stem: str) -> bool: ...

    @abstractmethod
    def product(self, layer: Any, k: int, n: int) -> Product: ...

    def create_weights(self, layer: Any, *sizes: Any, **more: Any) -> None:
        before = set(layer._parameters)
        with torch.device("meta" if self.uses_meta_device else torch.get_default_device()):
            self.stock.create_weights(layer, *sizes, **more)
        self.stored = [
            name for name, _ in layer.named_parameters(recurse=False) if name not in before
        ]
        for name in _INPUT_KEYS:
            vars(layer).pop(name, None)
        for stem in self.stems:
            self._check(layer, stem)
        layer.lttune_cache = ""
        if self.uses_meta_device:
            initialize_online_processing(layer)

    def _check(self, layer: Any, stem: str) -> None:
        own = {n.removeprefix(stem): getattr(layer, n) for n in self.stored if n.startswith(stem)}
        w: Any = own.get("weight")
        has_values = w is not None and (terms.is_wide(w) or w.dtype in terms.EIGHT_BITS)
        has_scales = all(own[name].is_floating_point() for name in own if "scale" in name)
        if not (has_values and has_scales) or own.keys() - _STORED:
            found = f"{type(self.stock).__name__}, which has {', '.join(self.stored)}"
            raise FileError(f"lttune cannot take the layers of {found}")
        if not (self._is_stored and self.rotation):
            return
        if self.is_split_along_k(layer, stem) and w.shape[-1] % self.rotation:
            raise ArgumentError(
                f"tensor parallelism leaves each GPU {w.shape[-1]} inputs of a layer, which this "
                f"checkpoint has rotated in blocks of {self.rotation}. Use fewer GPUs, or serve "
                "the float model with --quantization lttune"
            )
        # The files repeat the rotation for each layer, and vLLM needs a parameter for each tensor.
        self.hold(layer, f"{stem}rotation_block", torch.empty(0))
        getattr(layer, f"{stem}rotation_block").weight_loader = self._load_rotation

    def _load_rotation(self, param: Tensor, loaded_weight: Tensor, *_: Any, **__: Any) -> bool:
        if loaded_weight.item() != self.rotation:
            raise FileError(f"a rotation_block is {loaded_weight.item()}, not its config's")
        return True

    def process_weights_after_loading(self, layer: Any) -> None:
        if hasattr(layer, _IS_DONE):
            return
        weights = {stem: self._int8(layer, stem) for stem in self.stems}
        for name in self.stored:
            delattr(layer, name)
        for stem, weight in weights.items():
            for field, name in HELD.items():
                self.hold(layer, stem + name, getattr(weight, field))
        layer.lttune_products = [
            self.product(layer, weight.w.shape[-1], weight.w.shape[-2])
            for weight in weights.values()
        ]
        setattr(layer, _IS_DONE, True)

    def hold(self, layer: Any, name: str, tensor: Tensor | None) -> None:
        vars(layer).pop(name, None)
        layer.register_parameter(name, None if tensor is None else nn.Parameter(tensor, False))
        if tensor is not None:
            getattr(layer, name).weight_loader = self.load_late

    def load_late(self, *_: Any, **__: Any) -> bool:
        """Without a loader, vLLM would copy floats into our int8."""
        raise ArgumentError("this layer is int8 already; give it new weights with reload_weights")

    def _int8(self, layer: Any, stem: str) -> Any:
        def stored(name: str) -> Any:
            return getattr(getattr(layer, stem + name, None), "data", None)

        given = Weight(w := stored("weight"), None, rotation=self.rotation)
        if terms.is_wide(w):
            return Int8Weight.of(given).held
        scales = stored("weight_scale_inv" if stored("weight_scale") is None else "weight_scale")
        factors = self._factors(layer, w, scales.float(), self.widths(layer, stem))
        if not self._is_stored:
            w, w_scale = terms.quantized(w, self.rotation, torch.int8, factors)
            return Int8Weight.of(given._replace(w=w, w_scale=w_scale)).held
        scheme, x_scale = getattr(layer, "scheme", None), stored("input_scale")
        given = given._replace(
            w_scale=factors.scales,
            # Where the joined layers each have one, the largest covers them all.
            x_scale=None if x_scale is None else x_scale.abs().max(),
            x_zero_point=stored("input_zero_point"),
        )
        return Int8Weight.of(given, asymmetric=not getattr(scheme, "input_symmetric", True)).held

    def _factors(self, layer: Any, w: Tensor, scales: Tensor, widths: Sequence[int]) -> Any:
        """From a scale for each block, for each row, or for each stored matrix."""
        *stack, n, k = w.shape
        block = getattr(self.stock, "scale_block_size", None)
        if block := block or getattr(layer, "weight_block_size", None):
            rows, columns = block
            counts = -(-n // rows), -(-k // columns)
            if scales.shape == (*stack, *counts) and not any(each % rows for each in widths[:-1]):
                return terms.Factors(scales.repeat_interleave(rows, -2)[..., :n, :], columns)
        elif (scales := scales.reshape(*stack, -1, 1)).shape[-2] == n:
            return terms.Factors(scales, k)
        elif scales.shape[-2] == len(widths):
            repeats = torch.tensor(widths, device=scales.device)
            return terms.Factors(scales.repeat_interleave(repeats, -2), k)
        raise FileError(f"scales {list(scales.shape)} do not fit weights of {widths} rows")
