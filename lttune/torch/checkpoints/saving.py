"""`lttune.torch.save`: a converted model as a compressed-tensors checkpoint."""

import copy
import re
import weakref
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from lttune.core import checkpoint, folders
from lttune.core.resources import FilePath, user_path
from lttune.core.scheme import Scheme
from lttune.errors import ArgumentError, Error, FileError
from lttune.torch import terms
from lttune.torch.checkpoints import adopting
from lttune.torch.layers.experts import Int8Experts
from lttune.torch.layers.module import Int8Module, check_module, layers_of
from lttune.torch.weight import Int8Weight, held


def save(model: nn.Module, folder: FilePath, **save_pretrained_arguments: Any) -> None:
    """Write a converted transformers or diffusers model, in the place of any in the folder.

    The folder then has all of the new model or, whatever goes wrong, still all of the old one.
    So the disk needs room for both. After a kill, the files may be links into `.lttune-saving`
    until the next save; on a file system without links, config.json may be missing until then.

    Other arguments, such as `max_shard_size`, go to the model's `save_pretrained`. transformers
    and vLLM read what was converted with `rotate=False`, and only lttune reads rotated weights.
    The format can describe plain Hadamard blocks, but transformers ignores those in silence, and
    vLLM refuses them with tensor parallelism or a bias. Only lttune reads these, too:

    - an int8 Conv1D, as in GPT-2;
    - experts that lie stacked in the files, as in Llama 4 and GraniteMoe;
    - an int8 head in a model that ties more than its head, such as BART or T5;
    - a model whose usual layout would part a weight from its scales, such as Qwen3-VL-MoE.

    vLLM refuses dynamic activations with one scale for the tensor, and a model in which only some
    of q, k and v, or of gate and up, are int8. It also fails on rotated GPT-NeoX and BLOOM, and on
    an int8 layer that it never quantises, such as Qwen's `shared_expert_gate`.
    """
    path, arguments = user_path(folder), save_pretrained_arguments
    check_module(model)
    if arguments.get("push_to_hub"):
        arguments.setdefault("repo_id", path.absolute().name)
    try:
        state = arguments.pop("state_dict", None) or model.state_dict()
        _check_model(model, state)
        checkpoint.check_folder(path, arguments.get("variant"))
        weights = {key: each for key, each in state.items() if isinstance(each, Int8Weight)}
        with folders.replacing(path, checkpoint.WEIGHT_FILES, "config.json") as new:
            _write(model, state, weights, new, arguments)
    except Error:
        raise
    except Exception as error:  # A full disk alone gives errors of several kinds.
        raise FileError(f"cannot write {folder}: {error}") from error


def _write(
    model: Any, state: dict[str, Tensor], weights: dict[str, Any], folder: Path, arguments: Any
) -> None:
    if adopting.is_diffusers(model):
        from lttune.torch.checkpoints import diffusion

        diffusion.write(model, state, weights, folder, arguments)
        return
    is_original = arguments.pop("save_original_format", True)
    in_files, fields = _in_format(model, state, weights, is_original)
    twin = copy.copy(model)  # Float models may share the config.
    twin.config = copy.deepcopy(model.config)
    vars(twin.config).update(fields)
    arguments |= {"state_dict": in_files, "save_original_format": False}
    type(model).save_pretrained(twin, folder, **arguments)


def _check_model(model: nn.Module, state: dict[str, Tensor]) -> None:
    is_diffusers = adopting.is_diffusers(model)
    has_adapters = any(hasattr(type(module), "adapter_layer_names") for module in model.modules())
    if has_adapters or getattr(model, "_hf_peft_config_loaded", False):
        merge = "fuse_lora and unload_lora_weights" if is_diffusers else "peft's merge_and_unload"
        raise ArgumentError(
            f"a checkpoint holds no adapters; merge them with {merge}, or save the model before "
            "they are added, and them apart"
        )
    if not is_diffusers and model not in adopting.pretrained_parts(model):
        raise ArgumentError(
            "save takes a transformers model or a diffusers one; "
            "else use torch.save on a state_dict"
        )
    layers_of(model)  # Raises if it has none.
    if adopting.is_checkpoint(model):
        raise ArgumentError("some layers are still compressed-tensors'; convert without skip")
    with torch.device("meta"):
        build = type(model).from_config if is_diffusers else type(model)
        built = build(copy.deepcopy(model.config)).state_dict()
    for key, tensor in state.items():
        if tensor.is_meta:
            raise ArgumentError(f"{key} is not in memory; save the model before it is offloaded")
        if key not in built or built[key].shape != tensor.shape:
            raise ArgumentError(f"the config describes no such {key}; use torch.save on the model")


def _in_format(
    model: nn.Module, state: dict[str, Tensor], weights: dict[str, Any], is_original: bool
) -> tuple[Any, Any]:
    """The tensors of the files, and the fields that config.json gets."""
    from lttune.torch.checkpoints import layout

    in_files, is_as_asked = layout.in_files(model, state, weights, is_original)
    # A reader would put the float embedding in the place of an int8 layer that was tied to it.
    ties = model.all_tied_weights_keys
    is_untied = any(key in weights for tie in ties.items() for key in tie)
    fields = {"tie_word_embeddings": False} if is_untied and len(ties) == 1 else {}
    has_conv1d = any(weight.order == "kn" for weight in weights.values())
    ours_only = (
        has_conv1d
        or not is_as_asked
        or (is_untied and not fields)
        # Others would take int8 experts that are still stacked for floats.
        or any(t.dim() > 2 and f"{key}_scale" in in_files for key, t in in_files.items())
        # transformers would look for these experts as separate layers, and make up random ones.
        or any(type(module).__name__ == "Llama4TextExperts" for module in model.modules())
    )
    layers = _targets(model, weights, has_conv1d), _ignored(model, in_files)
    described = checkpoint.written(*layers, ours_only, is_original and is_as_asked)
    return in_files, fields | {"quantization_config": described}


def _targets(model: nn.Module, weights: dict[str, Any], has_conv1d: bool) -> dict[Scheme, Any]:
    targets: dict[Scheme, list[str]] = {}
    head = []  # vLLM's is no Linear, so it must be named.
    for name, scheme in {(k.rpartition(".")[0], held(w).scheme): 0 for k, w in weights.items()}:
        is_stack = isinstance(layer := model.get_submodule(name), Int8Experts)
        targets.setdefault(scheme, []).append(rf"re:{re.escape(name)}\.\d+\." if is_stack else name)
        head += [name] * (layer is model.get_output_embeddings())
    all_layers = ["Linear", *["Conv1D"] * has_conv1d, *head]
    return dict.fromkeys(targets, all_layers) if len(targets) == 1 else targets


def _ignored(model: nn.Module, in_files: dict[str, Tensor]) -> list[str]:
    """All that a reader may take for a linear layer, under its name in the model and in the files.

    vLLM builds routers and stacked experts from linear layers, though transformers does not.
    """
    ignored, embeddings = set(), set()
    has_int8_experts = any(isinstance(module, Int8Experts) for module in model.modules())
    for name, module in model.named_modules(remove_duplicate=False):
        ranks = {parameter.dim() for parameter in module.parameters(recurse=False)}
        if isinstance(module, Int8Module):
            continue
        if isinstance(module, nn.Embedding):
            embeddings.add(name)
        elif 3 in ranks and "expert" in name:
            last = re.escape(name.rpartition(".")[2])
            which = re.escape(name) if has_int8_experts else rf".*\.{last}"
            ignored.add(rf"re:{which}\.\d+\.")
        elif ranks & {2, 3}:
            ignored.add(name)
    patterns = [name.removeprefix("re:") for name in ignored if name.startswith("re:")]
    for key, tensor in in_files.items():
        name = key.removesuffix(".weight")
        is_matrix = name != key and tensor.dim() == 2 and terms.is_wide(tensor)
        if is_matrix and name not in embeddings and not any(re.match(p, name) for p in patterns):
            ignored.add(name)
    return sorted(ignored - {""})


class _SavePretrained:
    """A converted model's `save_pretrained`. A strong reference would make a cycle, and `del model`
    would no longer free the GPU's memory."""

    def __init__(self, model: nn.Module) -> None:
        self._model = weakref.ref(model)

    def __call__(self, save_directory: FilePath, **arguments: Any) -> None:
        model: Any = self._model()
        is_int8 = any(isinstance(module, Int8Module) for module in model.modules())
        is_ours = is_int8 and not getattr(model, "_hf_peft_config_loaded", False)
        (save if is_ours else type(model).save_pretrained)(model, save_directory, **arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        return _SavePretrained, (self._model(),)


def redirect_save_pretrained(model: nn.Module) -> None:
    """Its parts keep their own, which write floats, as whoever holds them will read floats."""
    if model in adopting.pretrained_parts(model):
        model.save_pretrained = _SavePretrained(model)
