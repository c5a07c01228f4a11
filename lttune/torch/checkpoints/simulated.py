"""Turning the layers that transformers loads from a checkpoint, and only simulates, into int8."""

from collections.abc import Collection
from functools import partial

from torch import nn

from lttune.core.scheme import Scheme
from lttune.errors import FileError
from lttune.torch.checkpoints.description import scheme_of
from lttune.torch.layers import replacing, terms
from lttune.torch.layers.experts import Int8Experts
from lttune.torch.layers.int8 import Fp8Linear, Int8Linear, Layer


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
            replacing.replace(model, names, partial(_int8_layer, scheme=schemes[names[0]]))


def _int8_layer(stored: nn.Module, scheme: Scheme) -> Layer:
    if not hasattr(stored, "weight"):
        return Int8Experts(stored, scheme.rotate)
    weight, scale = stored.weight.detach(), stored.weight_scale.detach()
    kind = Fp8Linear if scheme.fp8 else Int8Linear
    if terms.is_wide(weight):
        # The first call turns each weight into int8 * scale. Even bfloat16 is near enough to that
        # product to give the int8 back.
        weight = terms.narrowed(weight.float() / scale.float().reshape(-1, 1), kind.weight_dtype)
    return kind(
        weight,
        scale,
        stored.bias,
        input_scale=stored.input_scale if scheme.static else None,
        input_zero_point=stored.input_zero_point if scheme.static and scheme.asymmetric else None,
        per_tensor=scheme.per_tensor,
        asymmetric=scheme.asymmetric,
        rotate=scheme.rotate,
    )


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
