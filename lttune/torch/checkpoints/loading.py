"""`lttune.torch.load`: a W8A8 checkpoint, straight into int8 layers."""

import copy
import os
from pathlib import Path
from typing import Any

from lttune.core.checkpoint import SECTIONS, Description
from lttune.core.resources import FilePath, user_path
from lttune.errors import FileError, SetupError
from lttune.torch.checkpoints import adopting
from lttune.torch.checkpoints.saving import redirect_save_pretrained
from lttune.torch.fusion.fusing import fuse_model
from lttune.torch.layers.module import use_cache

# The arguments of `from_pretrained` that say where the files are, and so config.json too.
_PLACE = ("cache_dir", "force_download", "local_files_only", "revision", "subfolder", "token")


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
    arguments, such as `device_map` and `dtype`, go to transformers' `from_pretrained`. A diffusers
    model takes only `dtype`, `variant` and those that say where its files are, such as `subfolder`.

    Layers that a `device_map` puts on the disk need an `offload_folder`, and run in floats. A
    stored transform that our kernels cannot run is multiplied into the weight, which is then
    quantised again.
    """
    try:
        from lttune.torch.checkpoints import quantizer
    except ImportError as error:
        raise SetupError("load needs transformers 5; install the transformers extra") from error

    source, arguments = os.fspath(user_path(folder_or_name)), from_pretrained_arguments
    try:
        model = _from_diffusers(source, arguments)
        if model is None:
            model, info = _from_transformers(source, arguments, quantizer.NAME)
    except Exception as error:  # transformers meets a damaged file with errors of every kind.
        raise FileError(f"cannot load {source}: {error}") from error
    use_cache(model, cache)
    redirect_save_pretrained(model)
    if fuse or glue:
        fuse_model(model, glue)
    return (model, info) if arguments.get("output_loading_info") else model


def _from_transformers(source: str, given: dict[str, Any], method: str) -> tuple[Any, Any]:
    # Left unsaid, transformers would ask on the terminal.
    arguments = {"trust_remote_code": False} | given
    arguments.pop("output_loading_info", None)
    arguments["device_map"] = copy.copy(arguments.get("device_map"))  # The quantizer changes it.
    config = _config(source, arguments)
    holders = vars(config), vars(config.get_text_config())
    stored = next(filter(None, [h.pop(name, None) for h in holders for name in SECTIONS]), None)
    Description.read(stored)  # Refuse a scheme before its gigabytes are fetched.
    notes = {"stored": stored, "key_mapping": arguments.get("key_mapping")}
    config.quantization_config = notes | {"quant_method": method}
    model, info = _model_class(config, arguments["trust_remote_code"]).from_pretrained(
        source, config=config, output_loading_info=True, **arguments
    )
    if info["missing_keys"]:  # transformers only logs them, and leaves random weights.
        raise FileError(f"its files lack {min(info['missing_keys'])}")
    offload = model.hf_quantizer.offload
    adopting.forget_quantizer(model)
    offload(model, arguments.get("offload_folder"), arguments.get("offload_buffers", False))
    return model, info


def _from_diffusers(source: str, arguments: dict[str, Any]) -> Any:
    """None unless its config.json is diffusers'."""
    from transformers import PreTrainedConfig

    if "config" in arguments:
        return None
    place = {name: value for name, value in arguments.items() if name in _PLACE}
    if Path(source, place.get("subfolder") or "", "model_index.json").exists():
        raise FileError('it is a pipeline; name one of its parts, as with subfolder="transformer"')
    config = PreTrainedConfig.get_config_dict(source, **place)[0]
    if "_diffusers_version" not in config:
        return None
    import diffusers

    from lttune.torch.checkpoints import diffusion

    config.pop("_commit_hash", None)
    name = config["_class_name"]
    own = (kind for kind in _subclasses(diffusers.ModelMixin) if kind.__name__ == name)
    if not (kind := getattr(diffusers, name, next(own, None))):
        raise FileError(f"its config names {name}, which diffusers lacks")
    others = {name: value for name, value in arguments.items() if name not in place}
    return diffusion.read(kind, source, config, place, others)


def _subclasses(base: type) -> list[Any]:
    """The newest first: the program may have a class of its own."""
    kinds = [base]
    for kind in kinds:
        kinds += kind.__subclasses__()
    return kinds[::-1]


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


def _model_class(config: Any, trust_remote_code: bool) -> Any:
    import transformers

    name = (config.architectures or ["no architecture"])[0]
    remote = getattr(config, "auto_map", {}) if trust_remote_code else {}
    name = next((auto for auto, code in remote.items() if str(code).endswith(f".{name}")), name)
    kinds = _subclasses(transformers.PreTrainedModel)
    own = (kind for kind in kinds if (kind.__name__, kind.config_class) == (name, type(config)))
    if not hasattr(found := getattr(transformers, name, next(own, None)), "from_pretrained"):
        raise FileError(
            f"its config names {name}, which transformers lacks; "
            "pass trust_remote_code=True if the model brings its own code and you trust it"
        )
    return found
