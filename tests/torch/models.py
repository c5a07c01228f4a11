"""Tiny transformers models with random weights, and real ones from the hub."""

import pytest
import torch

from lttune.torch import Int8Linear, convert

transformers = pytest.importorskip("transformers")

SIZES = {"vocab_size": 99, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
LLAMA = SIZES | {"intermediate_size": 88, "num_key_value_heads": 2, "pad_token_id": 0}
SEQ2SEQ = {"vocab_size": 99, "d_model": 64, "decoder_start_token_id": 0}
BART = {
    f"{half}_{name}": size
    for half in ("encoder", "decoder")
    for name, size in {"layers": 1, "attention_heads": 4, "ffn_dim": 96}.items()
}
T5 = SEQ2SEQ | {"d_kv": 16, "d_ff": 96, "num_layers": 1, "num_heads": 4}
FAMILIES = {
    "BartForConditionalGeneration": SEQ2SEQ | BART,
    "BertForMaskedLM": SIZES | {"intermediate_size": 96},
    "BloomForCausalLM": SIZES,
    "DistilBertForSequenceClassification": {"vocab_size": 99, "dim": 48, "hidden_dim": 96},
    "FalconForCausalLM": SIZES,
    "FalconMambaForCausalLM": {"vocab_size": 99, "hidden_size": 64, "num_hidden_layers": 1},
    "Gemma2ForCausalLM": LLAMA | {"head_dim": 16},
    "GPT2LMHeadModel": SIZES,
    "GPTJForCausalLM": SIZES | {"rotary_dim": 8},
    "GPTNeoXForCausalLM": SIZES | {"intermediate_size": 96},
    "Llama4ForCausalLM": LLAMA | {"head_dim": 16, "num_local_experts": 2, "num_experts_per_tok": 2},
    "LlamaForCausalLM": LLAMA,
    "MambaForCausalLM": {"vocab_size": 99, "hidden_size": 64, "num_hidden_layers": 2},
    "MixtralForCausalLM": LLAMA | {"num_local_experts": 4, "num_experts_per_tok": 4},
    "OPTForCausalLM": SIZES | {"ffn_dim": 96, "word_embed_proj_dim": 64},
    "Phi3ForCausalLM": LLAMA,
    "Qwen2ForCausalLM": LLAMA,
    "Qwen3ForCausalLM": LLAMA | {"head_dim": 16},
    "Qwen3MoeForCausalLM": LLAMA
    | {"moe_intermediate_size": 48, "num_experts": 4, "num_experts_per_tok": 4},
    "T5ForConditionalGeneration": T5 | {"feed_forward_proj": "gated-gelu"},
}
MIXTURES = "MixtralForCausalLM", "Qwen3MoeForCausalLM"
# The keywords of Int8Linear for each scheme.
SCHEMES = {
    "dynamic": {},
    "asymmetric": {"asymmetric": True},
    "per tensor": {"per_tensor": True},
    "per tensor asymmetric": {"per_tensor": True, "asymmetric": True},
    "static": {"input_scale": 0.035},
    "static asymmetric": {"input_scale": 0.04, "input_zero_point": -9},
    "rotated": {"rotate": 1024},
    "rotated by 64": {"rotate": 64},
}


def tiny(family="LlamaForCausalLM", sizes=None, **changes):
    """The same weights on each call. Biases start as zeros, which would hide their loss."""
    torch.manual_seed(0)
    kind = getattr(transformers, family)
    model = (
        kind(kind.config_class(**(sizes or FAMILIES[family]) | changes))
        .eval()
        .requires_grad_(False)
    )
    for name, parameter in model.named_parameters():
        if name.endswith(".bias"):
            parameter.add_(0.02 * torch.randn_like(parameter))
    return model


def in_scheme(layer, scheme):
    weight = layer.weight
    return Int8Linear(weight.qdata, weight.scale, layer.bias, **SCHEMES[scheme])


def with_scheme(model, scheme):
    convert(model, rotate=SCHEMES[scheme].get("rotate", False))
    for name in int8_names(model):
        model.set_submodule(name, in_scheme(model.get_submodule(name), scheme))
    return model


def from_hub(kind, name):
    try:
        model = getattr(transformers, kind).from_pretrained(name, dtype=torch.float32)
        return model, transformers.AutoTokenizer.from_pretrained(name)
    except OSError as error:
        pytest.skip(f"cannot get {name}: {error}")


def logits(model):
    if model.main_input_name == "pixel_values":
        return model(torch.linspace(-9, 9, 2 * 3 * 8 * 8).sin().view(2, 3, 8, 8)).logits
    tokens = torch.arange(3, 27, device="cuda" if model.device.type == "cuda" else "cpu").view(
        2, 12
    )
    extra = {"decoder_input_ids": tokens[:, :5]} if model.config.is_encoder_decoder else {}
    return model(tokens, **extra).logits


def error(found, expected):
    return float((found.float() - expected.float()).norm() / expected.float().norm())


def int8_names(model):
    return [name for name, layer in model.named_modules() if isinstance(layer, Int8Linear)]
