"""Building a model on PyTorch's meta device, where weights have shapes alone, and reading it.

This module imports transformers. Only the process that `building` starts may import it.
"""

import json
import tempfile
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
import transformers
from torch import nn
from torch.nn.utils.parametrize import ParametrizationList
from transformers.pytorch_utils import Conv1D

from lttune.core.checkpoint import SECTIONS
from lttune.workloads.models import names
from lttune.workloads.models.building import BuildError, build_errors
from lttune.workloads.models.layer import Layer, Model, Split

# For a config that names no class: the fullest model first.
_TASKS = (
    "MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING",
    "MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING",
    "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING",
    "MODEL_FOR_MASKED_LM_MAPPING",
    "MODEL_FOR_CAUSAL_LM_MAPPING",
    "MODEL_MAPPING",
)
# The last holds the weight of a convolution that is normalised.
_LOOKUPS_AND_CONVOLUTIONS = (nn.Embedding, nn.modules.conv._ConvNd, ParametrizationList)
# The styles of transformers' plans for tensor parallelism. A weight is [N, K] to them.
_SPLITS = {
    "colwise": Split.N,
    "colwise_gather_output": Split.N,
    "packed_colwise": Split.N,
    "unit_colwise": Split.N,
    "rowwise": Split.K,
    "rowwise_split_input": Split.K,
    "packed_rowwise": Split.K,
    "mla_kv_a_proj": Split.NONE,
    "replicated_with_grad_allreduce": Split.NONE,
}


def read_model(fields: Mapping[str, Any]) -> Model:
    model = _build(fields)
    plan = getattr(model, "tp_plan", None) or {}
    output = _output_embeddings(model)
    layers, unread, styles = [], [], set()
    has_unplanned_experts = False
    for name, module in model.named_modules():
        if sizes := _linear_sizes(module):
            is_head = module is output or names.is_head(name)
            layer = Layer(name, *sizes, is_head=is_head, has_bias=module.bias is not None)
            if style := plan.get(names.kind(name)):
                styles.add((style, layer.is_head))
                layer = _planned(layer, style, model.get_submodule(name.rpartition(".")[0]))
            layers.append(layer)
        elif not isinstance(module, _LOOKUPS_AND_CONVOLUTIONS):
            for key, weight in module.named_parameters(name, recurse=False):
                if experts := _experts(key, weight.shape, module, model):
                    layers.append(experts)
                    has_unplanned_experts |= names.kind(key) not in plan
                elif names.may_be_multiplied(key, weight.shape):
                    unread.append(key)
    return Model(layers, unread, _unsplittable(model, styles), has_unplanned_experts)


def _build(fields: Mapping[str, Any]) -> Any:
    model_class, config_class = _classes(fields)
    text, towers = fields.get("text_config"), config_class.sub_configs.keys() - {"text_config"}
    # For towers that the file does not describe, transformers would make some up.
    if towers and not towers & fields.keys() and isinstance(text, dict) and "model_type" in text:
        return _build(text)
    with build_errors("transformers", model_class):
        # By way of a file, as only then does transformers decode what it wrote for infinity.
        with tempfile.NamedTemporaryFile("w") as file:
            json.dump({key: value for key, value in fields.items() if key not in SECTIONS}, file)
            file.flush()
            config = config_class.from_json_file(file.name)
        # Any other implementation may be code from the hub, or need a GPU.
        eager = {"attn_implementation": "eager", "experts_implementation": "eager"}
        with torch.device("meta"):
            return model_class._from_config(config, **eager)


def _classes(fields: Mapping[str, Any]) -> tuple[Any, Any]:
    """The model's and its config's. `auto_map`, which names remote code, is never read."""
    model_type, listed = fields.get("model_type"), fields.get("architectures")
    is_known = isinstance(model_type, str) and model_type in transformers.CONFIG_MAPPING
    config_class: Any = transformers.CONFIG_MAPPING[model_type] if is_known else None
    for name in listed if isinstance(listed, list) else ():
        named: Any = getattr(transformers, str(name), None)
        is_model = isinstance(named, type) and issubclass(named, transformers.PreTrainedModel)
        if is_model and named.config_class and config_class in (None, named.config_class):
            return named, named.config_class
    for task in _TASKS if is_known else ():
        if config_class in (classes := getattr(transformers, task)):
            found = classes[config_class]
            found = found[0] if isinstance(found, tuple) else found
            # Some tasks build only a part of a multimodal model, from a part of its config.
            if found.config_class not in config_class.sub_configs.values():
                return found, config_class
    raise BuildError(
        f"transformers {transformers.__version__} has no model for the model_type "
        f"{json.dumps(model_type):.40}"
    )


def _output_embeddings(model: Any) -> Any:
    try:
        return model.get_output_embeddings()
    except (AttributeError, NotImplementedError):
        return None


def _linear_sizes(module: Any) -> tuple[int, int] | None:
    if isinstance(module, Conv1D):
        k, n = module.weight.shape
    # A grouped layer has one weight, but multiplies its blocks apart.
    elif isinstance(module, nn.Linear) and "Grouped" not in type(module).__name__:
        n, k = module.weight.shape
    else:
        return None
    return k, n


def _experts(key: str, shape: Any, module: Any, model: Any) -> Layer | None:
    name = key.removesuffix(".weight")
    # DBRX lays its experts end to end, in one matrix.
    if len(shape) == 2 and (count := getattr(module, "moe_num_experts", None)):
        shape = count, shape[0] // count, shape[1]
    if not names.is_expert_stack(name, shape, type(module).__name__):
        return None
    if not hasattr(module, "is_transposed"):
        hidden = getattr(model.config.get_text_config(), "hidden_size", None)
        return names.stacked_experts(name, shape, getattr(module, "hidden_size", hidden))
    _, rows, columns = shape
    return names.expert_layer(name, *((rows, columns) if module.is_transposed else (columns, rows)))


def _planned(layer: Layer, style: str, parent: Any) -> Layer:
    split = _SPLITS.get(style, Split.NONE)
    if split is Split.N and layer.is_head:
        return replace(layer, split=Split.VOCABULARY)
    role, head_size = names.attention_role(layer.name), getattr(parent, "head_dim", None)
    # Unless its output is gathered, a GPU attends with what it holds, and so needs whole heads.
    needs_heads = role and split is Split.N and style != "colwise_gather_output"
    if needs_heads and isinstance(head_size, int) and layer.n % head_size == 0:
        split = Split.N if role == "q" else Split.KV_HEADS
        return replace(layer, split=split, parts=layer.n // head_size)
    return replace(layer, split=split)


def _unsplittable(model: Any, styles: set[tuple[str, bool]]) -> str:
    name = type(model).__name__
    if unknown := sorted({style for style, _ in styles} - _SPLITS.keys()):
        return f"the plan of {name} has the style {unknown[0]}, which lttune does not know"
    # Nearly every language model inherits a plan for its head alone.
    if all(is_head for _, is_head in styles):
        return f"transformers has no plan for the tensor parallelism of {name}"
    return ""
