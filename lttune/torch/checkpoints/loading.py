"""`lttune.torch.load`: a W8A8 checkpoint, straight into int8 layers."""

import copy
import os
import re
from typing import Any

from torch import nn

from lttune.core.resources import FilePath
from lttune.errors import Error, FileError, SetupError
from lttune.torch.checkpoints import simulated
from lttune.torch.checkpoints.description import Description
from lttune.torch.checkpoints.saving import redirect_save_pretrained
from lttune.torch.fusion import fused
from lttune.torch.layers.module import use_cache

# The arguments of `from_pretrained` that say where the files are, and so config.json too.
_PLACE = ("cache_dir", "force_download", "local_files_only", "revision", "subfolder", "token")
# transformers renames `weight` where it stacks experts into one tensor.
_WEIGHT_SCALE = re.compile(r"(weight|proj)_scale$")


def load(
    folder_or_name: FilePath,
    *,
    cache: FilePath | None = None,
    fuse: bool = False,
    glue: bool = False,
    **from_pretrained_arguments: Any,
) -> Any:
    """Open a compressed-tensors W8A8 model from a folder or the Hugging Face hub.

    No float copy of the model is made. `cache`, `fuse` and `glue` are as for `convert`; the other
    arguments, such as `device_map` and `dtype`, go to transformers' `from_pretrained`.
    """
    try:
        from lttune.torch.checkpoints import quantizer
    except ImportError as error:
        raise SetupError(
            "lttune.torch.load needs transformers 5; install lttune's transformers extra"
        ) from error

    source = os.fspath(folder_or_name)
    # Left unsaid, transformers would ask on the terminal.
    arguments = {"trust_remote_code": False} | from_pretrained_arguments
    wants_info = arguments.pop("output_loading_info", False)
    try:
        config = _config(source, arguments)
        stored = _stored_description(config)
        Description.read(stored)  # Refuse a scheme before its gigabytes are fetched.
        config.quantization_config = {"quant_method": quantizer.NAME, "stored": stored}
        model, info = _model_class(config, arguments["trust_remote_code"]).from_pretrained(
            source, config=config, output_loading_info=True, **arguments
        )
        _check_complete(model, info)
        simulated.replace_layers(model, model.hf_quantizer.schemes)
    except (Error, *quantizer.READING_ERRORS) as error:
        raise FileError(f"cannot load {source}: {error}") from error
    simulated.forget_quantizer(model)
    use_cache(model, cache)
    redirect_save_pretrained(model)
    if fuse or glue:
        fused.fuse(model, glue)
    return (model, info) if wants_info else model


def _config(source: str, arguments: dict[str, Any]) -> Any:
    """Takes out of `arguments` those that set a field of the config, as `from_pretrained` does."""
    from transformers import AutoConfig

    if isinstance(given := arguments.pop("config", source), str | os.PathLike):
        for_config = {name: value for name, value in arguments.items() if "dtype" not in name}
        config, unused = AutoConfig.from_pretrained(given, return_unused_kwargs=True, **for_config)
        for name in for_config.keys() - {*unused, *_PLACE, "trust_remote_code"}:
            del arguments[name]
        return config
    return copy.deepcopy(given)


def _stored_description(config: Any) -> dict[str, Any]:
    for holder in config, config.get_text_config():
        for name in "quantization_config", "compression_config":  # The second is its early name.
            if stored := vars(holder).pop(name, None):
                return dict(stored)
    raise FileError("it is not quantised; open it with from_pretrained, and call convert")


def _model_class(config: Any, trust_remote_code: bool) -> Any:
    import transformers

    name = (config.architectures or ["no architecture"])[0]
    remote = getattr(config, "auto_map", {}) if trust_remote_code else {}
    name = next((auto for auto, code in remote.items() if str(code).endswith(f".{name}")), name)
    if not hasattr(found := getattr(transformers, name, None), "from_pretrained"):
        raise FileError(
            f"its config names {name}, which transformers lacks; "
            "pass trust_remote_code=True if the model brings its own code and you trust it"
        )
    return found


def _check_complete(model: nn.Module, info: dict[str, Any]) -> None:
    """transformers only logs these, and would leave random weights, or int8 taken for floats."""
    layers, shapes = model.hf_quantizer.schemes, model.hf_quantizer.shapes
    if missing := sorted(key for key in info["missing_keys"] if key.rpartition(".")[0] in layers):
        raise FileError(f"its config makes a layer int8, but its files lack {missing[0]}")
    if unused := sorted(key for key in info["unexpected_keys"] if _WEIGHT_SCALE.search(key)):
        raise FileError(f"{unused[0]} is the scale of no linear layer that its config makes int8")
    for key, shape in shapes.items():
        weight, name = model.get_parameter(key), key.rpartition(".")[0]
        if weight.is_meta:
            raise FileError(f"device_map offloads {name}, but int8 layers must stay in memory")
        if weight.shape != shape:
            raise FileError(f"{key} is {list(weight.shape)}, not {list(shape)}")
