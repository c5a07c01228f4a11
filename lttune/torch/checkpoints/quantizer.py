"""The plug-in by which `from_pretrained` reads int8 weights as they are.

transformers builds the model without memory, lets this reshape its layers, and then finds, renames
and places the tensors of every shard as it does for any model.
"""

from typing import Any

import torch
from safetensors import SafetensorError
from torch import nn
from transformers.quantizers import HfQuantizer
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from lttune.core.scheme import Scheme
from lttune.torch.checkpoints.description import Description
from lttune.torch.layers.experts import STACKS
from lttune.torch.layers.replacing import is_conv1d

NAME = "lttune"
# What `from_pretrained` raises for a file that is absent, cut short or not the model's.
READING_ERRORS = (OSError, RuntimeError, SafetensorError, ValueError)


@register_quantization_config(NAME)
class Config(QuantizationConfigMixin):  # type: ignore[misc]
    def __init__(self, stored: dict[str, Any], quant_method: str = NAME) -> None:
        self.stored, self.quant_method = stored, quant_method


@register_quantizer(NAME)
class Quantizer(HfQuantizer):  # type: ignore[misc]
    requires_calibration = True
    is_trainable = False

    def is_serializable(self, *_: Any) -> bool:
        return False

    def param_needs_quantization(self, model: nn.Module, name: str, **_: Any) -> bool:
        """True waives transformers' check of the shape: a scale may be [], [1], [N] or [N, 1]."""
        return name.endswith((".weight_scale", "_proj_scale", ".input_scale", ".input_zero_point"))

    def _process_model_before_weight_loading(self, model: nn.Module, **_: Any) -> None:
        description = Description.read(self.quantization_config.stored)
        self.schemes: dict[str, Scheme] = {}
        self.shapes: dict[str, torch.Size] = {}  # Of each quantised weight, by its key.
        for name, module in model.named_modules():
            if scheme := description.scheme_for(name, module):
                self.schemes[name] = scheme
                shapes = _expect_quantized(module, scheme)
                self.shapes |= {f"{name}.{key}": shape for key, shape in shapes.items()}

    def update_weight_conversions(self, conversions: list[Any], *_: Any, **__: Any) -> list[Any]:
        """Where transformers stacks the experts' weights, it must stack their scales alike."""
        stacking = [c for c in conversions if c.target_patterns[0].endswith(STACKS)]
        return [*(_for_scales(c) for c in stacking if hasattr(c, "operations")), *conversions]


def _for_scales(converter: Any) -> Any:
    patterns = converter._original_source_patterns, converter._original_target_patterns
    names = ([f"{pattern.removesuffix('$')}_scale" for pattern in side] for side in patterns)
    return type(converter)(*names, operations=converter.operations)


def _expect_quantized(layer: nn.Module, scheme: Scheme) -> dict[str, torch.Size]:
    """Each tensor is cast to the dtype of the parameter that waits for it."""
    if hasattr(layer, "weight"):
        shapes = {"weight": layer.weight.shape[:: -1 if is_conv1d(layer) else 1]}
    else:
        shapes = {name: getattr(layer, name).shape for name in STACKS}
    bias = getattr(layer, "bias", None)
    expected = {
        **{name: (True, shape, getattr(torch, scheme.dtype)) for name, shape in shapes.items()},
        **{
            f"{name}_scale": (True, (*shape[:-1], 1), torch.float32)
            for name, shape in shapes.items()
        },
        "bias": (bias is not None, getattr(bias, "shape", ()), torch.float32),
        "input_scale": (scheme.static, (1,), torch.float32),
        "input_zero_point": (scheme.static and scheme.asymmetric, (1,), torch.int32),
        "rotation_block": (scheme.rotation, (1,), torch.int32),
    }
    for name, (is_stored, shape, dtype) in expected.items():
        if is_stored:
            empty = torch.empty(shape, dtype=dtype, device="meta")
            layer.register_parameter(name, nn.Parameter(empty, requires_grad=False))
    return shapes
