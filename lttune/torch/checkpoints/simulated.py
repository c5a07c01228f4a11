"""Turning the layers that transformers loads from a checkpoint, and only simulates, into int8."""

from collections.abc import Collection
from functools import partial

import torch
from torch import nn

from lttune.core.layer import Weight
from lttune.core.scheme import Scheme
from lttune.errors import FileError
from lttune.torch import terms
from lttune.torch.checkpoints.description import scheme_of
from lttune.torch.layers import replacing
from lttune.torch.layers.experts import STACKS
from lttune.torch.layers.module import Int8Module
from lttune.torch.weight import Int8Weight


def is_checkpoint(model: nn.Module) -> bool:
    return any(hasattr(module, "quantization_scheme") for module in model.modules())


def adopt(model: nn.Module, skipped: Collection[str]) -> None:
    """Every scheme is checked before the first layer changes."""
    schemes = {}
    for name, module in model.named_modules():
        if hasattr(module, "quantization_scheme") and name not in skipped:
            try:
                if not isinstance(module, nn.Linear):
                    raise FileError(f"lttune runs int8 linear layers, not {type(module).__name__}")
                schemes[name] = scheme_of(module.quantization_scheme.model_dump(mode="json"))
            except FileError as error:
                raise FileError(f"cannot convert {name}: {error}") from None
    replace_layers(model, schemes)
    if not is_checkpoint(model):
        forget_quantizer(model)


def replace_layers(model: nn.Module, schemes: dict[str, Scheme]) -> None:
    places: dict[int, list[str]] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        places.setdefault(id(module), []).append(name)
    for names in places.values():
        if names[0] in schemes:
            replacing.replace(
                model,
                names,
                partial(_int8_layer, scheme=schemes[names[0]], dtype=_float_dtype(model, names[0])),
            )


def _float_dtype(model: nn.Module, name: str) -> torch.dtype:
    """That which a layer's weight would have had."""
    dtype = getattr(getattr(model, "config", None), "dtype", None) or torch.float32
    overflows = set(name.split(".")) & set(getattr(model, "_keep_in_fp32_modules", None) or ())
    return torch.float32 if overflows and dtype == torch.float16 else dtype


def _int8_layer(stored: nn.Module, scheme: Scheme, dtype: torch.dtype) -> Int8Module:
    weights = {}
    for name in ("weight",) if hasattr(stored, "weight") else STACKS:
        w, scale = getattr(stored, name).detach(), getattr(stored, f"{name}_scale").detach().float()
        if w.dim() == 3:  # A checkpoint may have one scale for a whole gate, up or down.
            scale = scale.view(len(w), -1)
            scale = scale.repeat_interleave(w.shape[1] // scale.shape[1], 1)
        if terms.is_wide(w):
            # The first call turns each weight into int8 * scale. Even bfloat16 is near enough to
            # that product to give the int8 back.
            w = terms.narrowed(w.float() / scale.reshape(-1, 1), getattr(torch, scheme.dtype))
        x_scale = stored.input_scale if scheme.static else None
        zero_point = stored.input_zero_point if scheme.static and scheme.asymmetric else None
        given = Weight(w, scale, None, x_scale, zero_point, scheme.per_tensor, scheme.rotation)
        weights[name] = Int8Weight.of(given, dtype, scheme.asymmetric)
    return replacing.int8_layer(stored, weights)


def forget_quantizer(model: nn.Module) -> None:
    """Leave the model as `convert` leaves a float one, free to be cast, compiled and saved."""
    for module in model.modules():
        if hook := vars(module).pop("ct_decompress_hook", None):
            hook.remove()
        if hasattr(getattr(module, "config", None), "_is_quantized"):
            vars(module.config).pop("_is_quantized", None)
        if vars(module).pop("hf_quantizer", None):
            del module.quantization_method, module.is_quantized
            for config in module.config, module.config.get_text_config():
                vars(config).pop("quantization_config", None)
