"""Making int8 layers of stored ones, and of those that transformers has loaded and simulates."""

import sys
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lttune.core.checkpoint import about, scheme_of, section_of, transforms_of
from lttune.core.layer import Weight
from lttune.core.scheme import Scheme
from lttune.errors import ArgumentError, FileError
from lttune.torch import migration, plain, terms
from lttune.torch.layers import replacing
from lttune.torch.layers.module import Int8Module
from lttune.torch.weight import Int8Weight

Stored = tuple[Scheme, dict[str, Weight]]  # Of one layer. Its weights go by their names in it.
_USE_LOAD = "open its files with lttune.torch.load"


def pretrained_parts(model: nn.Module) -> list[Any]:
    """The modules that are transformers models."""
    kind = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())
    return [module for module in model.modules() if isinstance(module, kind)]


def is_diffusers(model: nn.Module) -> bool:
    kind = getattr(sys.modules.get("diffusers.models.modeling_utils"), "ModelMixin", ())
    return isinstance(model, kind)


def is_checkpoint(model: nn.Module) -> bool:
    return any(hasattr(module, "quantization_scheme") for module in model.modules())


def refuse_misread(model: nn.Module) -> None:
    """transformers passes over some descriptions and all transforms, and then computes nonsense."""
    for part in pretrained_parts(model):
        if any(isinstance(module, Int8Module) for module in part.modules()):
            continue
        fields, source = dict[str, Any](), part.config.name_or_path
        with suppress(OSError, ValueError):
            place = {"revision": vars(part.config).get("_commit_hash"), "local_files_only": True}
            fields = part.config.get_config_dict(source, **place)[0] if source else {}
        if transforms_of(in_files := section_of(fields)):
            raise FileError(f"transformers ignored the transform_config of {source}; {_USE_LOAD}")
        if hasattr(part, "hf_quantizer") and is_checkpoint(part) and not in_files:
            raise FileError(f"cannot check the config.json of {source} for transforms; {_USE_LOAD}")
        if section_of(part.config.to_dict()) and not hasattr(part.config, "_is_quantized"):
            raise FileError(f"transformers ignored how {source} is quantised; {_USE_LOAD}")
        for name, module in part.named_modules() if source else ():
            weights = () if is_checkpoint(module) else replacing.weights_of(module).values()
            if any(map(_are_eight_bits, weights)):
                raise FileError(f"{name} holds 8-bit values without their scales; {_USE_LOAD}")


def _are_eight_bits(floats: Tensor) -> bool:
    """No trained weights are that large and that coarse."""
    if type(floats) not in (Tensor, nn.Parameter) or floats.is_meta or not floats.numel():
        return False
    some = floats.detach().flatten(0, -2)[:16].float()
    return bool(some.abs().max() > 8) and any(terms.fits(some, kind) for kind in terms.EIGHT_BITS)


def adopt(model: nn.Module, skipped: Collection[str]) -> None:
    """Every layer is checked before the first one changes."""
    layers = {}
    for name, module in model.named_modules():
        if hasattr(module, "quantization_scheme") and name not in skipped:
            with about(f"cannot convert {name}"):
                layers[name] = _simulated(module)
    replace_layers(model, layers)
    if not is_checkpoint(model):
        forget_quantizer(model)


def _simulated(layer: nn.Module) -> Stored:
    scheme = scheme_of(layer.quantization_scheme.model_dump(mode="json"))
    if not isinstance(layer, nn.Linear) or not replacing.weights_of(layer) or layer._modules:
        raise FileError(f"lttune runs plain linear layers, not this {type(layer).__name__}")
    inputs = getattr(layer, "input_scale", None), getattr(layer, "input_zero_point", None)
    given = Weight(layer.weight, layer.weight_scale, None, *inputs)
    is_read = hasattr(layer.weight_scale, "_is_hf_initialized")
    if not is_read and not _values(given, scheme).float().abs().max() > 8:
        raise FileError(f"transformers did not find its scales; {_USE_LOAD}")
    return scheme, {"weight": given}


def replace_layers(
    model: nn.Module, layers: dict[str, Stored], dtype_of: Callable[[str], Any] | None = None
) -> None:
    """Empties `layers`, so that what each has stored is freed before the next is made.

    `dtype_of` gives the floats that a layer shows, by its name. By default they are transformers'.
    """
    dtype_of = dtype_of or partial(_float_dtype, model)
    places: dict[int, list[str]] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        places.setdefault(id(module), []).append(name)
    for names in places.values():
        if stored := [layers.pop(name) for name in names if name in layers]:
            make = partial(_int8_layer, *stored[0], dtype_of(names[0]))
            replacing.replace(model, names, make)


def _float_dtype(model: nn.Module, name: str) -> torch.dtype:
    """That which a layer's weight would have had."""
    dtype = getattr(getattr(model, "config", None), "dtype", None) or torch.float32
    overflows = set(name.split(".")) & set(getattr(model, "_keep_in_fp32_modules", None) or ())
    return torch.float32 if overflows and dtype == torch.float16 else dtype


def _values(given: Weight, scheme: Scheme) -> Tensor:
    """Beside scales, floats are those that the scales were found for, or else the values times
    them. Even bfloat16 is near enough to that product to give the values back."""
    w, dtype = given.w.detach(), getattr(torch, scheme.dtype)
    if not terms.is_wide(w):
        if w.dtype != dtype:
            raise ArgumentError(f"its weights are {w.dtype}, but its config says {dtype}")
        return w
    scale = given.w_scale.detach().to(w.device, torch.float32)
    steps = w.float() / terms.vector("weight_scale", scale, w, w.shape[:-1])[..., None]
    if steps.nan_to_num(0).abs().max() <= 4 * plain.largest(dtype):  # Calibration may clip.
        return terms.narrowed(steps, dtype)
    if not terms.fits(w, dtype):
        raise ArgumentError("its weights are floats that do not fit its scales")
    return w.to(dtype)


def _int8_layer(
    scheme: Scheme, stored: dict[str, Weight], dtype: torch.dtype, old: nn.Module
) -> Int8Module:
    weights = {}
    for name, given in stored.items():
        if given.rotation != scheme.rotation:
            raise ArgumentError(f"its rotation_block is {given.rotation}, not its config's")
        if scheme.static and given.x_scale is None:
            raise ArgumentError("its config says static, but the files lack its input_scale")
        x_scale = given.x_scale if scheme.static else None
        zero_point = given.x_zero_point if scheme.static else None
        if not scheme.asymmetric and zero_point is not None and not zero_point.float().any():
            zero_point = None
        inputs = x_scale, zero_point, scheme.per_tensor, scheme.rotation
        given = Weight(_values(given, scheme), given.w_scale, None, *inputs)
        weights[name] = Int8Weight.of(given, dtype, scheme.asymmetric)
    if "weight" not in weights and scheme != Scheme(rotation=scheme.rotation):
        raise ArgumentError("experts must be int8, with a symmetric dynamic scale for each token")
    layer = replacing.int8_layer(old, weights)
    if (bias := getattr(layer, "bias", None)) is not None:
        bias.data = migration.exact_bias(bias.data, dtype)
    return layer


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
