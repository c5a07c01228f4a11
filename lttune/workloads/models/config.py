"""Reading the fields of a Hugging Face config, with a message for each that is wrong."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from lttune.core.problem import MAX_SIZE
from lttune.workloads.models.layer import MAX_COUNT

# What configs call the count of routed experts, and of those that a token goes through.
_EXPERT_COUNTS = ("n_routed_experts", "num_local_experts", "num_experts", "moe_num_experts")
_CHOICE_COUNTS = (
    "num_experts_per_tok",
    "experts_per_token",
    "top_k_experts",
    "moe_top_k",
    "moe_topk",
    "moe_k",
)


class Mixture(NamedTuple):
    experts: int
    top_k: int


def mixture_of(fields: Mapping[str, Any]) -> Mixture | None:
    """From the config's own fields, or else from those of one of its parts."""
    for part in fields, *(value for value in fields.values() if isinstance(value, dict)):
        counts = (
            [part[key] for key in keys if type(part.get(key)) is int]
            for keys in (_EXPERT_COUNTS, _CHOICE_COUNTS)
        )
        match tuple(counts):
            case [experts, *_], [top_k, *_] if 1 <= top_k <= experts <= MAX_COUNT:
                return Mixture(experts, top_k)
    return None


def is_diffusers(fields: Mapping[str, Any]) -> bool:
    """A model_type decides nothing, as some of diffusers' models have one too."""
    return "_class_name" in fields and "architectures" not in fields


def library_of(fields: Mapping[str, Any]) -> str:
    return "diffusers" if is_diffusers(fields) else "transformers"


class MissingFieldError(ValueError):
    """A config lacks a size that its family has no default for."""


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
            return MissingFieldError(f"{key} is missing; copy it from the model's own config.json")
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

    @property
    def blocks(self) -> range:
        """Where all blocks are alike, a config need not count them."""
        return range(self.depth if self.has("num_hidden_layers") else 1)
