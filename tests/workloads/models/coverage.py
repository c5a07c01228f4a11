"""Judging `--model` on one of transformers' model types, against a forward pass."""

import itertools
import re
import tempfile
import warnings
from enum import Enum
from unittest import mock

import huggingface_hub
import torch
import transformers
from torch import nn
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from lttune.errors import CacheWarning, Error
from lttune.workloads import models
from lttune.workloads.models.meta_device import read_model
from tests.workloads.models.forward_pass import Gemm, by_input, gemms_of

MODEL_TYPES = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
TOKENS = 4
INDEXER = {
    "indexer_n_heads": 4,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 256,
    "indexer_budget": 64,
    "indexer_compress_ratio": 4,
}
# What some types' default configs lack to make a model that runs.
COMPLETIONS = {
    "cohere_compass_text": {
        "rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4}}
    },
    "dbrx": {
        "attn_config": {"rope_theta": 1e4, "clip_qkv": 8},
        "ffn_config": {"hidden_size": 2048},
    },
    "deepseek_v2": {"num_experts_per_tok": 6},
    "dots1": {"n_routed_experts": 8, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "hunyuan_v1_dense": {"head_dim": 128},
    "hunyuan_v1_moe": {"head_dim": 128},
    "lfm2_moe": {"num_hidden_layers": 4, "layer_types": ["conv", "full_attention"] * 2},
    "ministral": {"head_dim": 128},
    "nemotron": {"num_key_value_heads": 8},
    "qwen4_exp": {"text_config": INDEXER},
    "qwen4_exp_text": INDEXER,
    "reformer": {"is_decoder": True},
    "rwkv": {"rescale_every": 0},
    "xmod": {"default_language": "en_XX"},
}


class Verdict(Enum):
    RIGHT = "right"
    WARNED = "incomplete, with a warning"
    REFUSED = "refused"
    UNCHECKED = "not checked, as transformers cannot build or run its default config"
    WRONG = "WRONG IN SILENCE"


def judge(model_type):
    with (
        mock.patch.object(huggingface_hub.constants, "HF_HUB_OFFLINE", True),
        # In this process, to import transformers once and not for every model.
        mock.patch.object(models, "built_model", read_model),
        tempfile.TemporaryDirectory() as folder,
        warnings.catch_warnings(record=True) as caught,
    ):
        warnings.simplefilter("ignore")
        warnings.simplefilter("always", CacheWarning)
        transformers.logging.set_verbosity_error()
        try:
            model = saved_model(model_type, folder)
            gemms = gemms_of(model, input_ids=torch.arange(3, 3 + TOKENS)[None], use_cache=False)
        except Exception as error:
            return Verdict.UNCHECKED, repr(error)
        try:
            apart, fused = (
                set(models.model_layers(folder, lm_head=True, separate=s)) for s in (True, False)
            )
        except Error as error:
            return Verdict.REFUSED, str(error)
    missed, faults = compare(model, gemms, apart, fused)
    warned = " ".join(str(warning.message) for warning in caught)
    faults += [f"{name} is missed" for name in missed if not is_excused(name, warned)]
    if faults:
        return Verdict.WRONG, "; ".join(faults)
    return (Verdict.WARNED, ", ".join(missed)) if missed else (Verdict.RIGHT, "")


def is_excused(weight, warned):
    """A warning excuses only the omissions that it names."""
    return weight in warned or ("towers" in warned and "vision" in weight)


def saved_model(model_type, folder):
    config = transformers.AutoConfig.for_model(model_type, **COMPLETIONS.get(model_type, {}))
    # A state-space model pads its tokens to a whole chunk, which takes long and moves no layer.
    for name in "chunk_size", "mamba_chunk_size":
        if name in vars(config):
            setattr(config, name, TOKENS)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(
            config, attn_implementation="eager", experts_implementation="eager", dtype=torch.float32
        )
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(folder)
    return model


def compare(model, gemms, apart, fused):
    """The weights that have no shape, and what else is wrong with and without --separate."""
    ran = {gemm.weight for gemm in gemms}
    # A pass over text leaves towers and cross-attention idle. There the modules are the truth.
    idle = [
        Gemm(f"{name}.weight", module.in_features, module.out_features, input_id=0)
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear) and f"{name}.weight" not in ran
    ]
    missed, faults, possible_apart, possible_fused = [], [], set(), set()
    for group in by_input(gemm for gemm in gemms + idle if not is_router(model, gemm)):
        sums = {
            part: (group[0].k, sum(gemm.n for gemm in part))
            for size in range(1, len(group) + 1)
            for part in itertools.combinations(group, size)
        }
        possible_apart |= {(gemm.k, gemm.n) for gemm in group}
        possible_fused |= set(sums.values())
        for gemm in group:
            if (gemm.k, gemm.n) not in apart:
                missed.append(gemm.weight)
            elif not any(gemm in part and shape in fused for part, shape in sums.items()):
                faults.append(f"no fused shape holds {gemm.weight}")
        for part, shape in sums.items():
            if must_be_fused(part) and part[0].weight in ran and shape not in fused:
                faults.append(f"{part[0].weight} is not fused")
    faults += [f"--separate invents {shape}" for shape in apart - possible_apart]
    faults += [f"fusing invents {shape}" for shape in fused - possible_fused]
    return without_repeats(missed), without_repeats(faults)


def without_repeats(texts):
    return list(dict.fromkeys(re.sub(r"\.\d+\.", ".*.", text) for text in texts))


def must_be_fused(gemms):
    names = " ".join(sorted(gemm.weight.lower().split(".")[-2] for gemm in gemms))
    return re.fullmatch(r"(\w*?)k(?:ey)?(\w*) \1q(?:uery)?\2 \1v(?:alue)?\2|gate(\w*) up\3", names)


def is_router(model, gemm):
    """By the classes and sizes around the weight, where the code under test goes by its name."""
    owners = list(itertools.accumulate(gemm.weight.split(".")[:-1], getattr, initial=model))
    if any(re.search("Router|TopK", type(owner).__name__) for owner in owners):
        return True
    experts = [owner._modules["experts"] for owner in owners if "experts" in owner._modules]
    return any(gemm.n in (1, getattr(each, "num_experts", 1)) for each in experts)
