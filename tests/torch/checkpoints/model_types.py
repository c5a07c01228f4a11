"""A tiny model of any of transformers' types, and what becomes of it when it is saved."""

import copy
import re
import warnings

import torch
import transformers
from transformers.models.auto import modeling_auto

from lttune.torch import convert, load, save
from lttune.torch.layers.replacing import is_replaceable
from tests.torch.checkpoints.published import assert_same_state
from tests.workloads.models.coverage import COMPLETIONS

_MAPPINGS = ("CAUSAL_LM", "IMAGE_TEXT_TO_TEXT", "SEQ_TO_SEQ_CAUSAL_LM", "MASKED_LM")
_MAPPINGS += ("SPEECH_SEQ_2_SEQ", "IMAGE_CLASSIFICATION")
CLASSES = {
    model_type: name if isinstance(name, str) else name[0]
    for task in _MAPPINGS[::-1]
    for model_type, name in getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING_NAMES").items()
}
_DEPTH = r"\w*(num_hidden_layers|num_layers|n_layers?|coder_layers)|depth"
_SIZES = {
    r"(\w+_)?(hidden_size|embed_dim|d_model|n_embd|hidden_dim|emb_dim)|dim|embedding_size": 64,
    r"\w*(intermediate_size|ffn_dim|ffn_hidden_size|_ff|mlp_dim|d_inner|dff)\w*": 48,
    _DEPTH: 4,
    r"mamba_d_head": 32,
    r"\w*(attention_heads|num_heads|n_heads?|key_value_heads|kv_heads)": 4,
    r"(num|n)_(local_|routed_)?experts|moe_num_experts": 4,
    r"num_experts_per_tok|moe_k|moe_topk|top_k_experts": 2,
    r"n_group|topk_group|first_k_dense_replace": 1,
    r"head_dim|d_kv|\w*lora_rank": 16,
    r"\w*vocab_size\w*": 128,
    r"\w*(projection_dim|n_positions|max_position_embeddings)": 128,
}


def _shrink(config, sizes):
    fields = vars(config)
    depth = getattr(config, "num_hidden_layers", None)
    for name, value in list(fields.items()):
        size = next((n for pattern, n in sizes.items() if re.fullmatch(pattern, name)), None)
        if isinstance(value, transformers.PreTrainedConfig):
            _shrink(value, sizes)
        elif type(value) is int and re.search("_token_(id|index)$", name):
            fields[name] = min(value, 2)
        elif type(value) is int and size:
            fields[name] = min(value, size)
        elif name in ("_out_features", "_out_indices", "stage_names"):
            del fields[name]
        elif isinstance(value, list) and len(value) == depth and _DEPTH in sizes:
            fields[name] = value[:4]


def built(model_type):
    """None if transformers cannot build a small one with linear layers from its defaults."""
    as_deep = {pattern: size for pattern, size in _SIZES.items() if pattern != _DEPTH}
    return _built(model_type, _SIZES) or _built(model_type, as_deep)


def _built(model_type, sizes):
    try:
        kind = getattr(transformers, CLASSES[model_type])
        config = kind.config_class(**copy.deepcopy(COMPLETIONS.get(model_type, {})))
        _shrink(config, sizes)
        config = kind.config_class.from_dict(config.to_dict())  # It derives some sizes anew.
        with torch.device("meta"):
            empty = kind(copy.deepcopy(config))
        layers = sum(map(is_replaceable, empty.modules()))  # One may be the head.
        if empty.num_parameters() > 3e7 or layers < 2:
            return None
        torch.manual_seed(0)
        return kind(config).eval()
    except Exception:
        return None


def assert_round_trip(model, folder, rotate):
    with warnings.catch_warnings(action="ignore"):
        convert(model, rotate=rotate)
    save(model, folder)
    assert_same_state(load(folder), model)
