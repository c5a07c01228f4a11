"""The tiny models whose files each release keeps. Pickles name `Block`, so it must stay here."""

import torch
from torch import nn

from lttune.torch import Int8Linear, convert

_SIZES = {"vocab_size": 8, "hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
_TOKENS = {"bos_token_id": 0, "eos_token_id": 1, "initializer_range": 0.1}
_LLAMA = _SIZES | {"head_dim": 4, "num_key_value_heads": 1, "intermediate_size": 8}
FAMILIES = {
    "LlamaForCausalLM": _LLAMA,
    "MixtralForCausalLM": _LLAMA | {"num_local_experts": 2, "num_experts_per_tok": 2},
    "GPT2LMHeadModel": _SIZES | {"hidden_size": 16, "n_inner": 72, "n_positions": 8},
    "BertForMaskedLM": _SIZES
    | {"hidden_size": 16, "intermediate_size": 72, "max_position_embeddings": 8},
}
# The keywords of Int8Linear for each kind of activations.
SCHEMES = (
    {"per_tensor": True},
    {"asymmetric": True},
    {"input_scale": 0.03},
    {"input_scale": 0.04, "input_zero_point": -9},
)


class Block(nn.Module):
    """A user's own class, with siblings, a gate and a norm."""

    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = nn.Linear(72, 8), nn.Linear(72, 8), nn.Linear(8, 5)
        self.norm, self.act = nn.RMSNorm(72, eps=1e-5), nn.SiLU()

    def forward(self, x):
        x = self.norm(x)
        return self.down(self.act(self.gate(x)) * self.up(x))


def sequential():
    """72 inputs are one block that rotates, and a rest that neither rotates nor fills 16 bytes."""
    return nn.Sequential(nn.Linear(72, 12), nn.ReLU(), nn.Linear(12, 7, bias=False))


def transformer(family, **changes):
    import transformers

    kind = getattr(transformers, family)
    model = kind(kind.config_class(**FAMILIES[family] | _TOKENS | changes)).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.dim() == 1:  # Zeros and ones would hide the loss of a bias or a norm.
                parameter.add_(0.1 * torch.randn_like(parameter))
    return model


def int8_layer(k, n, **scheme):
    weight = torch.randint(-128, 128, (n, k), dtype=torch.int8)
    return Int8Linear(weight, torch.rand(n) / 500, torch.randn(n), **scheme)


def schemes():
    return nn.Sequential(*(int8_layer(72 if s is SCHEMES[0] else 12, 12, **s) for s in SCHEMES))


def rotated_experts():
    """Their second projection is wide enough to rotate too."""
    return convert(transformer("MixtralForCausalLM", intermediate_size=64), rotate=True)


def plain(family, **options):
    return convert(transformer(family), rotate=False, **options)


# Each call makes a converted model with other weights.
CONVERTED = {
    "plain": lambda: convert(sequential(), rotate=False),
    "rotated": lambda: convert(sequential(), rotate=True),
    "bfloat16": lambda: convert(sequential().bfloat16(), rotate=False),
    "schemes": schemes,
    "block-fused": lambda: convert(Block(), rotate=False, fuse=True),
    "block-glued": lambda: convert(Block(), rotate=True, glue=True),
    "llama": lambda: plain("LlamaForCausalLM"),
    "llama-fused": lambda: plain("LlamaForCausalLM", fuse=True),
    "llama-glued": lambda: plain("LlamaForCausalLM", glue=True),
    "llama-rotated": lambda: convert(transformer("LlamaForCausalLM"), rotate=True, head=True),
    "gpt2": lambda: plain("GPT2LMHeadModel"),
    "gpt2-rotated": lambda: convert(transformer("GPT2LMHeadModel"), rotate=True),
    "experts": lambda: plain("MixtralForCausalLM"),
    "experts-rotated": rotated_experts,
    "bert": lambda: plain("BertForMaskedLM"),  # It has a layer outside its blocks.
}
