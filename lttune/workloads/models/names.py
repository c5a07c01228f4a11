"""What a layer's name says: whether it is a router or a head, and which layers run as one."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from lttune.workloads.models.layer import Layer, Split

# What each sibling is called, in one model or another.
_ROLES = {
    "q": "q|q_proj|q_lin|query|query_proj|wq|project_q|linear_q|to_q",
    "k": "k|k_proj|k_lin|key|key_proj|wk|project_k|linear_k|to_k",
    "v": "v|v_proj|v_lin|value|value_proj|wv|project_v|linear_v|to_v",
    "gate": "gate_proj|w1|wi_0|w_0|proj_up_gate",
    "up": "up_proj|w3|v1|wi_1|w_1|proj_up",
    "q_down": "q_a_proj|wq_a",
    "kv_down": "kv_a_proj_with_mqa|wkv_a",
}
_ROLE_OF = {name: role for role, names in _ROLES.items() for name in names.split("|")}
# The siblings that serving engines multiply in one GEMM.
_FUSED = (
    ("q", "k", "v"),
    ("gate", "up"),
    ("q_down", "kv_down"),
    ("in_proj_qkv", "in_proj_z"),
    ("in_proj_b", "in_proj_a"),
)
# There the queries come from other tokens than the keys and values.
_CROSS_ATTENTION = re.compile(r"cross|encoder_att|encdec|xattn", re.IGNORECASE)
_HEAD = re.compile(
    r"(^|\.)(\w*lm_head|lm_heads|cls|predictions|classifier|pre_classifier|score|qa_outputs"
    r"|embed_out|output_layer|vocab_transform|vocab_projector|generator_predictions)(\.|$)"
    r"|^(output|head)$"
)
_ROUTERS = {"router", "shared_expert_gate"}
_MIXTRALS_MLP = "block_sparse_moe"  # In the files. transformers renames it.
_EXPERTS_OUTPUT = re.compile(r"down|w2|wo|fc2|output")
# Parameters with two or more dimensions that are looked up, added or scaled by.
_NO_FACTOR = re.compile(r"bias|embed|pos|norm|scale|zero_point|token|A_log|mask")


def kind(name: str) -> str:
    """The name that a layer shares with its copies in other blocks: layers.*.mlp.down_proj."""
    return re.sub(r"\.\d+(?=\.|$)", ".*", name)


def may_be_multiplied(key: str, shape: Sequence[int]) -> bool:
    """Whether a parameter outside the linear layers could be the weight of a GEMM all the same."""
    is_matrix = sum(size > 1 for size in shape) >= 2
    return is_matrix and not _NO_FACTOR.search(key.removesuffix(".weight").rpartition(".")[2])


def is_expert_stack(name: str, shape: Sequence[int], class_name: str = "") -> bool:
    is_expert = "expert" in f"{name} {class_name}".lower()
    return is_expert and len(shape) == 3 and may_be_multiplied(name, shape)


def is_routed(name: str) -> bool:
    return "experts" in name.split(".")


def aliases(name: str) -> list[str]:
    """Files hold routed experts one by one, and engines as one module. The first stands for all."""
    block, found, child = name.partition(".experts.")
    if not found:
        return [name]
    if "." in child:
        return [name, f"{block}.experts", f"{block.replace(_MIXTRALS_MLP, 'mlp')}.experts"]
    usual, mixtrals = ("down_proj", "w2") if is_expert_output(name) else ("gate_proj", "w1")
    mixtral = re.sub(r"mlp$", _MIXTRALS_MLP, block)
    return [
        name,
        f"{block}.experts",
        f"{block}.experts.0.{usual}",
        f"{mixtral}.experts.0.{mixtrals}",
    ]


def is_head(name: str) -> bool:
    return _HEAD.search(name) is not None


def attention_role(name: str) -> str | None:
    """q, k or v, if the layer is one of these."""
    role = _family_and_role(name)[1]
    return role if role in ("q", "k", "v") else None


def expert_layer(name: str, k: int, n: int) -> Layer:
    """Engines split an expert as they do an MLP, along its inner width."""
    if is_expert_output(name):
        return Layer(name, k, n, Split.K)
    return Layer(name, k, n, Split.N, n // 2 if "gate_up" in name else 0)


def is_expert_output(name: str) -> bool:
    return _EXPERTS_OUTPUT.search(name.rpartition(".")[2]) is not None


def stacked_experts(name: str, shape: Sequence[int], hidden: int | None) -> Layer | None:
    """The layer of a weight [experts, K, N] or [experts, N, K]. The hidden size tells which."""
    _, rows, columns = shape
    if hidden not in (rows, columns):
        return None
    outer, inner = (rows, columns) if rows == hidden else (columns, rows)
    return expert_layer(name, *((inner, outer) if is_expert_output(name) else (outer, inner)))


def may_be_router(name: str) -> bool:
    """For a layer whose neighbours are not known yet. A router's usual name is `gate`."""
    return bool({*_ROUTERS, "gate"} & set(name.split(".")))


def routers(names: Sequence[str]) -> set[str]:
    """The layers that choose or weigh experts. They are tiny, and never quantised."""
    mixtures = {name.partition(".experts.")[0] for name in names if ".experts." in name}
    return {
        name
        for name in names
        if _ROUTERS & set(name.split(".")) or f"{name}.".partition(".gate.")[0] in mixtures
    }


def joined(layers: Iterable[Layer], *, separate: bool) -> Iterator[Layer]:
    """The layers as they are multiplied: one name is one weight, and siblings may be fused."""
    families: dict[str, dict[str, Layer]] = {}
    for layer in layers:
        family, role = _family_and_role(layer.name)
        siblings = families.setdefault(family, {})
        if (earlier := siblings.get(role)) and earlier.name == layer.name:
            siblings[role] = replace(earlier, n=earlier.n + layer.n)
        else:
            siblings[layer.name if earlier else role] = layer
    for family, siblings in families.items():
        fusable = [("k", "v")] if _CROSS_ATTENTION.search(family) else _FUSED
        for roles in () if separate else fusable:
            _fuse(siblings, roles)
        yield from siblings.values()


def _fuse(siblings: dict[str, Layer], roles: Sequence[str]) -> None:
    parts = [siblings[role] for role in roles if role in siblings]
    if len(parts) == len(roles) and len({(part.k, part.format) for part in parts}) == 1:
        for role in roles[1:]:
            del siblings[role]
        n, has_bias = sum(part.n for part in parts), any(part.has_bias for part in parts)
        name = "+".join([parts[0].name, *(part.name.rpartition(".")[2] for part in parts[1:])])
        siblings[roles[0]] = replace(parts[0], name=name, n=n, has_bias=has_bias)


def _family_and_role(name: str) -> tuple[str, str]:
    family, _, child = name.rpartition(".")
    return family, _ROLE_OF.get(child.lower(), child)
