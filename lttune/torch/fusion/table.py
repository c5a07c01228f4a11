"""What can be fused in which of transformers' classes. Any other class runs unfused."""

from typing import NamedTuple


class Siblings(NamedTuple):
    """These layers all read the module's first argument, which nothing changes meanwhile."""

    layers: tuple[str, ...]
    # If it names a child, the module is down_proj(activation(gate) * up), and no more.
    activation: str = ""


class Block(NamedTuple):
    """Pairs of children: an RMSNorm, and the Siblings whose first argument is its result."""

    feeds: tuple[tuple[str, str], ...]


class Norm(NamedTuple):
    eps: str  # The attribute that holds it.
    adds_one: bool = False


_LIKE_LLAMA = "Llama Mistral Ministral Mixtral Qwen2 Qwen2Moe Qwen3 Qwen3Moe Granite SmolLM3 Olmoe"
_GEMMAS = "Gemma Gemma2 Gemma3"
_DECODERS = f"{_LIKE_LLAMA} {_GEMMAS} Olmo2 Olmo3 FlexOlmo"
_ATTENTIONS = f"{_DECODERS} Phimoe GraniteMoe Llama4Text OPT ViT"
_PRE_NORM, _FIRST = f"{_LIKE_LLAMA} Phi3 GraniteMoe", ("input_layernorm", "self_attn")

# The beginnings of the classes' names, their end, and what holds for those.
_ROWS: list[tuple[str, str, Siblings | Block | Norm]] = [
    (_ATTENTIONS, "Attention", Siblings(("q_proj", "k_proj", "v_proj"))),
    ("Phi3", "Attention", Siblings(("qkv_proj",))),
    ("Bert Roberta XLMRoberta ViT", "SelfAttention", Siblings(("query", "key", "value"))),
    ("DistilBert", "SelfAttention", Siblings(("q_lin", "k_lin", "v_lin"))),
    (_DECODERS, "MLP", Siblings(("gate_proj", "up_proj"), "act_fn")),
    ("Llama4Text", "MLP", Siblings(("gate_proj", "up_proj"), "activation_fn")),
    ("Phi3", "MLP", Siblings(("gate_up_proj",), "activation_fn")),
    (f"{_PRE_NORM} Gemma", "DecoderLayer", Block((_FIRST, ("post_attention_layernorm", "mlp")))),
    ("Gemma2 Gemma3", "DecoderLayer", Block((_FIRST, ("pre_feedforward_layernorm", "mlp")))),
    (_PRE_NORM, "RMSNorm", Norm("variance_epsilon")),
    (_GEMMAS, "RMSNorm", Norm("eps", adds_one=True)),
]
TABLE = {family + end: entry for families, end, entry in _ROWS for family in families.split()}
