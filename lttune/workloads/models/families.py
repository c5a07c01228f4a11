"""What the fields of a Hugging Face config mean, for each family of models."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from lttune.workloads.models.config import Config


@dataclass(frozen=True)
class Attention:
    heads: int
    kv_heads: int
    head_size: int


@dataclass(frozen=True)
class LatentAttention:
    """DeepSeek's: keys and values, and queries unless `q_rank` is 0, pass through a low rank."""

    heads: int
    q_rank: int
    kv_rank: int
    nope_size: int
    rope_size: int
    value_size: int


@dataclass(frozen=True)
class Mlp:
    width: int
    blocks: Sequence[int]  # Those that have it.
    name: str = "mlp"

    @property
    def is_routed(self) -> bool:
        return self.name == _ROUTED


_ROUTED, _SHARED = "mlp.experts", "mlp.shared_experts"


def _grouped(config: Config) -> Attention:
    heads = config.heads
    kv_heads = config.size("num_key_value_heads", null=heads)
    if heads % kv_heads:
        raise config.invalid("num_key_value_heads", f"a divisor of the {heads} heads")
    if config.has("head_dim"):
        return Attention(heads, kv_heads, config.size("head_dim"))
    if config.hidden % heads:
        raise config.invalid("hidden_size", f"a multiple of the {heads} heads")
    return Attention(heads, kv_heads, config.hidden // heads)


def _with_kv_heads(config: Config, kv_heads: int | None) -> Attention:
    fields = {**config.fields, config.key("num_key_value_heads"): kv_heads}
    return _grouped(Config(fields, config.aliases))


def _multi_head(config: Config) -> Attention:
    return _with_kv_heads(config, None)


def _falcon(config: Config) -> Attention:
    # The old architecture's configs also hold a count of KV heads, which the model ignores.
    if config.flag("new_decoder_architecture"):
        return _grouped(config)
    return _with_kv_heads(config, 1 if config.flag("multi_query") else None)


def _chatglm(config: Config) -> Attention:
    return _grouped(config) if config.flag("multi_query_attention") else _multi_head(config)


def _latent(config: Config) -> LatentAttention:
    sizes = ("kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")
    return LatentAttention(
        config.heads, config.size("q_lora_rank", null=0), *map(config.size, sizes)
    )


def _dense(config: Config, sparse: Sequence[int] = ()) -> list[Mlp]:
    """The plain MLP of the blocks that are not `sparse`, if there are any."""
    blocks = sorted(set(config.blocks) - set(sparse))
    return [Mlp(config.size("intermediate_size"), blocks)] if blocks else []


def _fourfold(config: Config) -> list[Mlp]:
    is_given = config.has("intermediate_size")
    return _dense(config) if is_given else [Mlp(4 * config.hidden, config.blocks)]


def _mixtral_experts(config: Config) -> list[Mlp]:
    return [Mlp(config.size("intermediate_size"), config.blocks, _ROUTED)]


def _qwen_experts(config: Config) -> list[Mlp]:
    step, dense = config.size("decoder_sparse_step"), config.fields.get("mlp_only_layers") or []
    if not isinstance(dense, list) or any(type(layer) is not int for layer in dense):
        raise config.invalid("mlp_only_layers", "a list of layer numbers")
    if config.fields.get("num_experts", config.fields.get("num_local_experts")) == 0:
        return _dense(config)
    sparse = sorted(set(range(step - 1, config.depth, step)) - set(dense))
    mlps = _dense(config, sparse)
    return [*mlps, Mlp(config.size("moe_intermediate_size"), sparse, _ROUTED)] if sparse else mlps


def _deepseek_experts(config: Config) -> list[Mlp]:
    first, step = config.size("first_k_dense_replace", least=0), config.size("moe_layer_freq")
    sparse = [block for block in range(first, config.depth) if block % step == 0]
    mlps = _dense(config, sparse)
    if not sparse:
        return mlps
    routed = Mlp(config.size("moe_intermediate_size"), sparse, _ROUTED)
    # The shared experts run as one wide MLP.
    shared = config.size("n_shared_experts", null=0, least=0) * routed.width
    return [*mlps, routed, Mlp(shared, sparse, _SHARED)] if shared else [*mlps, routed]


@dataclass(frozen=True)
class Family:
    attention: Callable[[Config], Attention | LatentAttention] = _grouped
    # Each kind of MLP: dense, routed expert and shared expert.
    mlps: Callable[[Config], list[Mlp]] = _dense
    # Whether q, k and v are one weight, and gate and up another, which --separate cannot part.
    stores_fused: bool = False
    gated: bool = True
    # Whether a square layer comes before the output head.
    head_transform: bool = False
    # Where its blocks lie, and its own name for each layer of a block that it renames.
    blocks_name: str = "model.layers"
    layer_names: Mapping[str, str] = field(default_factory=dict)
    # The family's own name for each of Llama's fields that it renames.
    aliases: Mapping[str, str] = field(default_factory=dict)
    # What the model's code takes for a field that genuine configs omit. Other fields must be there.
    defaults: Mapping[str, Any] = field(default_factory=dict)
    # The same for a text_config, which may leave out every field that equals its default.
    nested_defaults: Mapping[str, Any] = field(default_factory=dict)


# Falcon's and ChatGLM's.
_MEGATRON_NAMES = {
    "self_attn.qkv_proj": "self_attention.query_key_value",
    "self_attn.o_proj": "self_attention.dense",
    "mlp.up_proj": "mlp.dense_h_to_4h",
    "mlp.gate_up_proj": "mlp.dense_h_to_4h",
    "mlp.down_proj": "mlp.dense_4h_to_h",
}


def _falcon_family(heads_key: str, kv_key: str, *, new: bool, multi_query: bool) -> Family:
    aliases = {
        "num_attention_heads": heads_key,
        "num_key_value_heads": kv_key,
        "intermediate_size": "ffn_hidden_size",
        "num_hidden_layers": "n_layer",
    }
    defaults = {kv_key: None, "new_decoder_architecture": new, "multi_query": multi_query}
    return Family(
        _falcon,
        _fourfold,
        stores_fused=True,
        gated=False,
        blocks_name="transformer.h",
        layer_names=_MEGATRON_NAMES,
        aliases=aliases,
        defaults=defaults,
    )


_GEMMA_3 = Family(
    defaults={"head_dim": 256},
    nested_defaults={
        "hidden_size": 2304,
        "num_hidden_layers": 26,
        "intermediate_size": 9216,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "vocab_size": 262208,
    },
)

# By model_type. These need no transformers; for any other model, transformers is asked.
FAMILIES = {
    "llama": Family(defaults={"num_key_value_heads": None}),
    "mistral": Family(),
    "mixtral": Family(
        mlps=_mixtral_experts,
        layer_names={
            "mlp.experts.gate_up_proj": "block_sparse_moe.experts.0.w1",
            "mlp.experts.down_proj": "block_sparse_moe.experts.0.w2",
        },
    ),
    "qwen2": Family(defaults={"add_qkv_bias": True}),
    "qwen3": Family(defaults={"head_dim": 128}),
    "qwen3_moe": Family(mlps=_qwen_experts, defaults={"decoder_sparse_step": 1}),
    "gemma2": Family(defaults={"head_dim": 256}),
    "gemma3": _GEMMA_3,
    "gemma3_text": _GEMMA_3,
    "phi3": Family(stores_fused=True, defaults={"num_key_value_heads": None}),
    "deepseek_v3": Family(_latent, _deepseek_experts, defaults={"moe_layer_freq": 1}),
    "gpt2": Family(
        _multi_head,
        _fourfold,
        stores_fused=True,
        gated=False,
        blocks_name="transformer.h",
        layer_names={
            "self_attn.qkv_proj": "attn.c_attn",
            "self_attn.o_proj": "attn.c_proj",
            "mlp.up_proj": "mlp.c_fc",
            "mlp.down_proj": "mlp.c_proj",
        },
        defaults={"bias": True},
        aliases={
            "num_hidden_layers": "n_layer",
            "hidden_size": "n_embd",
            "intermediate_size": "n_inner",
            "num_attention_heads": "n_head",
        },
    ),
    "falcon": _falcon_family("num_attention_heads", "num_kv_heads", new=False, multi_query=True),
    # Falcon 7B and 40B as first published.
    "RefinedWebModel": _falcon_family("n_head", "n_head_kv", new=False, multi_query=False),
    "RefinedWeb": _falcon_family("n_head", "n_head_kv", new=True, multi_query=False),
    "chatglm": Family(
        _chatglm,
        stores_fused=True,
        blocks_name="transformer.encoder.layers",
        layer_names=_MEGATRON_NAMES,
        aliases={
            "num_hidden_layers": "num_layers",
            "bias": "add_bias_linear",
            "intermediate_size": "ffn_hidden_size",
            "num_key_value_heads": "multi_query_group_num",
            "head_dim": "kv_channels",
            "vocab_size": "padded_vocab_size",
        },
        defaults={"multi_query_attention": False, "kv_channels": 128},
    ),
    "bert": Family(
        _multi_head,
        gated=False,
        head_transform=True,
        blocks_name="bert.encoder.layer",
        layer_names={
            "self_attn.q_proj": "attention.self.query",
            "self_attn.k_proj": "attention.self.key",
            "self_attn.v_proj": "attention.self.value",
            "self_attn.o_proj": "attention.output.dense",
            "mlp.up_proj": "intermediate.dense",
            "mlp.down_proj": "output.dense",
        },
        defaults={"bias": True},
    ),
}


def is_family(model_type: object) -> bool:
    return isinstance(model_type, str) and model_type in FAMILIES


def is_covered(fields: Mapping[str, Any]) -> bool:
    """Whether the table knows the language model in a parsed config.json."""
    text = _language_fields(fields)
    return is_family(text["model_type"]) and not text.get("add_cross_attention")


def identify(fields: Mapping[str, Any]) -> tuple[Family, Config]:
    """The family and the config of a language model that `is_covered`."""
    text = _language_fields(fields)
    family = FAMILIES[text["model_type"]]
    defaults = {**family.defaults, **(family.nested_defaults if "text_config" in fields else {})}
    return family, Config({**defaults, **text}, family.aliases)


def _language_fields(fields: Mapping[str, Any]) -> dict[str, Any]:
    if not isinstance(text := fields.get("text_config", fields), dict):
        raise Config(fields, {}).invalid("text_config", "an object with the model's sizes")
    return {"model_type": fields.get("model_type"), **text}
