"""The layers of the families that need no transformers."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from lttune.workloads.models.config import Config
from lttune.workloads.models.families import Attention, Family, LatentAttention, Mlp, identify
from lttune.workloads.models.layer import Layer, Model, Split

# The layers to which each field of a config gives a bias, by the start of their names in Llama.
_BIASES = {
    "bias": ("self_attn", "mlp"),
    "attention_bias": ("self_attn",),
    "add_qkv_bias": ("self_attn.q", "self_attn.k", "self_attn.v"),
    "mlp_bias": ("mlp",),
}


def family_model(fields: Mapping[str, Any], lm_head: bool) -> Model:
    """Raises ValueError, naming the field, if a size is missing or absurd."""
    family, config = identify(fields)
    attention, mlps, hidden = family.attention(config), family.mlps(config), config.hidden
    if isinstance(attention, Attention):
        projections = _attention_layers(attention, hidden, family.stores_fused)
    else:
        projections = _latent_layers(attention, hidden)
    parts: list[tuple[str, list[Layer], Sequence[int]]] = [
        ("self_attn", projections, config.blocks)
    ]
    parts += [(mlp.name, _mlp_layers(mlp, hidden, family), mlp.blocks) for mlp in mlps]
    blocks_name = "model.language_model.layers" if "text_config" in fields else family.blocks_name
    layers = []
    for parent, children, blocks in parts:
        own = [_in_block(layer, parent, family, config) for layer in children]
        layers += [replace(x, name=f"{blocks_name}.{i}.{x.name}") for i in blocks for x in own]
    if lm_head:
        if family.head_transform:
            layers.append(Layer("cls.predictions.transform.dense", hidden, hidden, is_head=True))
        vocabulary = config.size("vocab_size")
        layers.append(Layer("lm_head", hidden, vocabulary, Split.VOCABULARY, is_head=True))
    return Model(layers)


def _in_block(layer: Layer, parent: str, family: Family, config: Config) -> Layer:
    """The layer under the family's own name, which is the one that a quantisation config uses."""
    name = f"{parent}.{layer.name}"
    has_bias = any(
        name.startswith(starts) and config.fields.get(config.key(key))
        for key, starts in _BIASES.items()
    )
    return replace(layer, name=family.layer_names.get(name, name), has_bias=has_bias)


def _attention_layers(attention: Attention, hidden: int, is_fused: bool) -> list[Layer]:
    heads, kv_heads = attention.heads, attention.kv_heads
    queries, keys = heads * attention.head_size, kv_heads * attention.head_size
    # Layers of one name are the parts of one weight.
    q, k, v = ["qkv_proj"] * 3 if is_fused else ["q_proj", "k_proj", "v_proj"]
    return [
        Layer(q, hidden, queries, Split.N, heads),
        Layer(k, hidden, keys, Split.KV_HEADS, kv_heads),
        Layer(v, hidden, keys, Split.KV_HEADS, kv_heads),
        Layer("o_proj", queries, hidden, Split.K, heads),
    ]


def _latent_layers(attention: LatentAttention, hidden: int) -> list[Layer]:
    heads, q_rank, kv_rank = attention.heads, attention.q_rank, attention.kv_rank
    queries = heads * (attention.nope_size + attention.rope_size)
    keys_and_values = heads * (attention.nope_size + attention.value_size)
    return [
        # The projections down to the low ranks have no heads, so every GPU holds all of them.
        *([Layer("q_a_proj", hidden, q_rank)] if q_rank else []),
        Layer("kv_a_proj_with_mqa", hidden, kv_rank + attention.rope_size),
        Layer("q_b_proj" if q_rank else "q_proj", q_rank or hidden, queries, Split.N, heads),
        Layer("kv_b_proj", kv_rank, keys_and_values, Split.N, heads),
        Layer("o_proj", heads * attention.value_size, hidden, Split.K, heads),
    ]


def _mlp_layers(mlp: Mlp, hidden: int, family: Family) -> list[Layer]:
    if not family.gated:
        inward = ["up_proj"]
    elif family.stores_fused or mlp.is_routed:
        inward = ["gate_up_proj"] * 2
    else:
        inward = ["gate_proj", "up_proj"]
    return [
        *(Layer(name, hidden, mlp.width, Split.N) for name in inward),
        Layer("down_proj", mlp.width, hidden, Split.K),
    ]
