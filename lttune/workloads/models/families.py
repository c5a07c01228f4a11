"""What the fields of a Hugging Face config mean, for each family of models."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from lttune.core.problem import MAX_SIZE

# The most heads or layers. More is a typing mistake, and would make the loops over them slow.
MAX_COUNT = 4096


@dataclass(frozen=True)
class Config:
    """A config's fields, under Llama's names. A missing or absurd one raises ValueError."""

    fields: Mapping[str, Any]
    aliases: Mapping[str, str]

    def key(self, name: str) -> str:
        """The name as the file spells it, or as it should."""
        alias = self.aliases.get(name, name)
        return name if name in self.fields and alias not in self.fields else alias

    def invalid(self, name: str, expected: str) -> ValueError:
        key = self.key(name)
        if key not in self.fields:
            return ValueError(f"{key} is missing; copy it from the model's own config.json")
        return ValueError(f"{key} is {json.dumps(self.fields[key]):.40}; it must be {expected}")

    def has(self, name: str) -> bool:
        return self.fields.get(self.key(name)) is not None

    def size(self, name: str, null: int | None = None, least: int = 1, most: int = MAX_SIZE) -> int:
        """A whole number. Where the field may be null, `null` is what that stands for."""
        value: Any = self.fields.get(self.key(name), "missing")
        if value is None and null is not None:
            return null
        if type(value) not in (int, float) or not least <= value <= most or value % 1:
            raise self.invalid(name, f"a whole number from {least} to {most}, without quotes")
        return int(value)

    def flag(self, name: str) -> bool:
        if not isinstance(value := self.fields.get(self.key(name)), bool):
            raise self.invalid(name, "true or false, without quotes")
        return value

    @property
    def hidden(self) -> int:
        return self.size("hidden_size")

    @property
    def heads(self) -> int:
        return self.size("num_attention_heads", most=MAX_COUNT)

    @property
    def depth(self) -> int:
        return self.size("num_hidden_layers", most=MAX_COUNT)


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


def _one_width(config: Config) -> list[int]:
    return [config.size("intermediate_size")]


def _fourfold(config: Config) -> list[int]:
    return _one_width(config) if config.has("intermediate_size") else [4 * config.hidden]


def _qwen_experts(config: Config) -> list[int]:
    step, dense = config.size("decoder_sparse_step"), config.fields.get("mlp_only_layers") or []
    if not isinstance(dense, list) or any(type(layer) is not int for layer in dense):
        raise config.invalid("mlp_only_layers", "a list of layer numbers")
    if config.fields.get("num_experts", config.fields.get("num_local_experts")) == 0:
        return _one_width(config)
    sparse = [(layer + 1) % step == 0 and layer not in dense for layer in range(config.depth)]
    widths = [] if all(sparse) else _one_width(config)
    return [*widths, config.size("moe_intermediate_size")] if any(sparse) else widths


def _deepseek_experts(config: Config) -> list[int]:
    first, step = config.size("first_k_dense_replace", least=0), config.size("moe_layer_freq")
    sparse = [layer >= first and layer % step == 0 for layer in range(config.depth)]
    widths = [] if all(sparse) else _one_width(config)
    if not any(sparse):
        return widths
    expert = config.size("moe_intermediate_size")
    # The shared experts run as one wide MLP.
    shared = config.size("n_shared_experts", null=0, least=0) * expert
    return [*widths, expert, shared] if shared else [*widths, expert]


@dataclass(frozen=True)
class Family:
    attention: Callable[[Config], Attention | LatentAttention] = _grouped
    # The inner width of each kind of MLP: dense, routed expert and shared expert.
    mlp_widths: Callable[[Config], list[int]] = _one_width
    gated: bool = True
    # Whether a square layer comes before the output head.
    head_transform: bool = False
    # The family's own name for each of Llama's fields that it renames.
    aliases: Mapping[str, str] = field(default_factory=dict)
    # What the model's code takes for a field that genuine configs omit. Other fields must be there.
    defaults: Mapping[str, Any] = field(default_factory=dict)
    # The same for a text_config, which may leave out every field that equals its default.
    nested_defaults: Mapping[str, Any] = field(default_factory=dict)


def _falcon_family(heads_key: str, kv_key: str, *, new: bool, multi_query: bool) -> Family:
    aliases = {
        "num_attention_heads": heads_key,
        "num_key_value_heads": kv_key,
        "intermediate_size": "ffn_hidden_size",
    }
    defaults = {kv_key: None, "new_decoder_architecture": new, "multi_query": multi_query}
    return Family(_falcon, _fourfold, gated=False, aliases=aliases, defaults=defaults)


_GEMMA_3 = Family(
    defaults={"head_dim": 256},
    nested_defaults={
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "vocab_size": 262208,
    },
)

# By model_type.
FAMILIES = {
    "llama": Family(defaults={"num_key_value_heads": None}),
    "mistral": Family(),
    "mixtral": Family(),
    "qwen2": Family(),
    "qwen3": Family(defaults={"head_dim": 128}),
    "qwen3_moe": Family(mlp_widths=_qwen_experts, defaults={"decoder_sparse_step": 1}),
    "gemma2": Family(defaults={"head_dim": 256}),
    "gemma3": _GEMMA_3,
    "gemma3_text": _GEMMA_3,
    "phi3": Family(defaults={"num_key_value_heads": None}),
    "deepseek_v3": Family(_latent, _deepseek_experts, defaults={"moe_layer_freq": 1}),
    "gpt2": Family(
        _multi_head,
        _fourfold,
        gated=False,
        aliases={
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
        aliases={
            "intermediate_size": "ffn_hidden_size",
            "num_key_value_heads": "multi_query_group_num",
            "head_dim": "kv_channels",
            "vocab_size": "padded_vocab_size",
        },
        defaults={"multi_query_attention": False, "kv_channels": 128},
    ),
    "bert": Family(_multi_head, gated=False, head_transform=True),
}


def identify(fields: object) -> tuple[Family, Config]:
    """The family and the config of the language model in a parsed config.json, or ValueError."""
    if not isinstance(fields, dict) or "model_type" not in fields:
        raise ValueError("there is no model_type; give the config.json of a Hugging Face model")
    model_type, nested = fields["model_type"], "text_config" in fields
    if nested:
        if not isinstance(fields["text_config"], dict):
            raise Config(fields, {}).invalid("text_config", "an object with the model's sizes")
        fields = fields["text_config"]
        model_type = fields.get("model_type", model_type)
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        raise ValueError(
            f"model_type {json.dumps(model_type):.40} is none of {', '.join(FAMILIES)}; "
            "list the model's layers in a --shapes file instead"
        )
    if fields.get("add_cross_attention"):
        raise ValueError("cross-attention is not covered; list the layers in a --shapes file")
    family = FAMILIES[model_type]
    defaults = {**family.defaults, **(family.nested_defaults if nested else {})}
    return family, Config({**defaults, **fields}, family.aliases)
