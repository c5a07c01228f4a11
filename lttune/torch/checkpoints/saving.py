"""`lttune.torch.save`: a converted model as a compressed-tensors checkpoint."""

import re
import sys
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from lttune.core.resources import FilePath
from lttune.core.scheme import Scheme
from lttune.errors import ArgumentError, file_errors
from lttune.torch import terms
from lttune.torch.checkpoints import description, simulated
from lttune.torch.layers.experts import STACKS, Int8Experts
from lttune.torch.layers.module import Int8Module, layers_of
from lttune.torch.weight import Int8Weight, held

_STACKED_SCALES = tuple(f".{name}_scale" for name in STACKS)


def save(model: nn.Module, folder: FilePath, **save_pretrained_arguments: Any) -> None:
    """Write a converted transformers model in the format that `load`, transformers and vLLM read.

    Other arguments, such as `max_shard_size`, go to transformers' `save_pretrained`. The format
    cannot describe `rotate`, GPT-2's Conv1D or Llama 4's experts: only `load` opens those.
    """
    if not _is_pretrained(model):
        raise ArgumentError("save takes a transformers model; else use torch.save on a state_dict")
    layers = layers_of(model)
    if simulated.is_checkpoint(model):
        raise ArgumentError("some layers are still compressed-tensors'; convert without skip")
    state = _in_format(save_pretrained_arguments.pop("state_dict", None) or model.state_dict())
    is_renamed = save_pretrained_arguments.get("save_original_format", True)
    state = _with_scales_unstacked(model, state) if is_renamed else state
    described = _described(model, layers, _as_in_files(model, state) if is_renamed else state)
    fields = _untied_head(model, layers) | {"quantization_config": described}
    with file_errors("write", folder), _configured(model.config, fields):
        Path(folder).mkdir(parents=True, exist_ok=True)  # transformers only logs a failure.
        type(model).save_pretrained(model, folder, state_dict=state, **save_pretrained_arguments)


def _is_pretrained(module: nn.Module) -> bool:
    modeling = sys.modules.get("transformers.modeling_utils")
    return modeling is not None and isinstance(module, modeling.PreTrainedModel)


def _in_format(given: dict[str, Tensor]) -> dict[str, Tensor]:
    state = dict(given)
    for key, weight in given.items():
        if isinstance(weight, Int8Weight):
            state[key], layer = weight.qdata.contiguous(), key.rpartition(".")[0]
            # A channel of zeros has the scale 0, by which other readers would divide.
            state[f"{key}_scale"] = weight.scale.where(weight.scale != 0, 1)[..., None]
            if weight.input_scale is not None:
                state[f"{layer}.input_scale"] = weight.input_scale.clone()
            if weight.input_zero_point is not None:
                state[f"{layer}.input_zero_point"] = weight.input_zero_point.to(torch.int8)
            if weight.rotation:
                state[f"{layer}.rotation_block"] = torch.tensor([weight.rotation]).int()
    return state


def _with_scales_unstacked(model: nn.Module, state: dict[str, Tensor]) -> dict[str, Tensor]:
    """transformers writes each expert's weights apart. Under their names, so it does the scales."""
    from transformers.core_model_loading import revert_weight_conversion

    state = dict(state)
    stacked = [key for key in state if key.endswith(_STACKED_SCALES)]
    apart = revert_weight_conversion(
        model, {key.removesuffix("_scale"): state.pop(key) for key in stacked}
    )
    # Some releases squeeze each expert's column.
    columns = {key: scale[:, None] if scale.dim() == 1 else scale for key, scale in apart.items()}
    return state | {f"{key}_scale": column.clone() for key, column in columns.items()}


def _untied_head(model: nn.Module, layers: dict[str, Int8Module]) -> dict[str, Any]:
    """A reader would put the float embedding in the place of an int8 layer that was tied to it."""
    ties = model.all_tied_weights_keys
    broken = [key for tie in ties.items() for key in tie if key.rpartition(".")[0] in layers]
    if broken and (len(ties) > 1 or not getattr(model.config, "tie_word_embeddings", False)):
        raise ArgumentError(f"cannot save {broken[0]}, which is tied; leave its layer unconverted")
    return {"tie_word_embeddings": False} if broken else {}


def _described(
    model: nn.Module, layers: dict[str, Int8Module], in_files: dict[str, Tensor]
) -> dict[str, Any]:
    names: dict[Scheme, list[str]] = {}
    for name, layer in layers.items():
        target = rf"re:{re.escape(name)}\.\d+\." if isinstance(layer, Int8Experts) else name
        names.setdefault(held(next(iter(layer.int8_weights().values()))).scheme, []).append(target)
    has_conv1d = any(getattr(layer, "ORDER", "") == "kn" for layer in layers.values())
    if len(names) == 1:
        # vLLM's head is no Linear, so it must be named.
        head = [name for name, layer in layers.items() if layer is model.get_output_embeddings()]
        names = {scheme: ["Linear", *["Conv1D"] * has_conv1d, *head] for scheme in names}
    # In a compressed-tensors checkpoint, transformers looks for these experts as separate layers,
    # and makes do with random ones.
    has_llama4 = any(type(module).__name__ == "Llama4TextExperts" for module in model.modules())
    # Others would take int8 experts that are still stacked for floats.
    has_stacks = any(key.endswith(_STACKED_SCALES) for key in in_files)
    ours_only = has_conv1d or has_llama4 or has_stacks
    return description.written(names, _ignored(model, in_files), ours_only)


def _as_in_files(model: nn.Module, state: dict[str, Tensor]) -> dict[str, Tensor]:
    """transformers renames, splits or joins some models' weights as it writes them."""
    from transformers.core_model_loading import revert_weight_conversion

    in_files: dict[str, Tensor] = revert_weight_conversion(
        model, {key: tensor.to("meta") for key, tensor in state.items()}
    )
    for key, tensor in in_files.items():
        scale = in_files.get(f"{key}_scale")
        if (
            tensor.dtype in (torch.int8, torch.float8_e4m3fn)
            and tensor.dim() > 1
            and (scale is None or len(scale) != len(tensor))
        ):
            raise ArgumentError(f"transformers would write {key} without its scales; skip it")
    return in_files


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
            which = (
                re.escape(name)
                if has_int8_experts
                else rf".*\.{re.escape(name.rpartition('.')[2])}"
            )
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


@contextmanager
def _configured(config: Any, fields: dict[str, Any]) -> Iterator[None]:
    """Only while saving, since float models may share the config."""
    before = {name: vars(config)[name] for name in fields if name in vars(config)}
    vars(config).update(fields)
    try:
        yield
    finally:
        for name in fields:
            del vars(config)[name]
        vars(config).update(before)


class _SavePretrained:
    """A converted model's `save_pretrained`. A strong reference would make a cycle, and `del model`
    would no longer free the GPU's memory."""

    def __init__(self, model: nn.Module) -> None:
        self._model = weakref.ref(model)

    def __call__(self, save_directory: FilePath, **arguments: Any) -> None:
        save(self._model(), save_directory, **arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        return _SavePretrained, (self._model(),)


def redirect_save_pretrained(model: nn.Module) -> None:
    """transformers' own would write int8 weights that `from_pretrained` takes for floats."""
    for module in filter(_is_pretrained, model.modules()):
        if any(isinstance(layer, Int8Module) for layer in module.modules()):
            module.save_pretrained = _SavePretrained(module)
