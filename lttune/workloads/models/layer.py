"""A model as its linear layers, and each GPU's share of them."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto

from lttune.errors import ArgumentError
from lttune.workloads.models.formats import INT8, Format

# The most heads, blocks or GPUs. More is a typing mistake, and would make the loops over them slow.
MAX_COUNT = 4096


class Split(Enum):
    """How tensor parallelism divides a layer."""

    NONE = auto()  # Every GPU holds all of it.
    K = auto()
    N = auto()
    KV_HEADS = auto()  # As N, but with more GPUs than heads, each has a copy of one.
    VOCABULARY = auto()  # As N, but rounded up.


@dataclass(frozen=True)
class Layer:
    name: str  # As in the checkpoint: model.layers.0.mlp.down_proj. Of experts, one stands for all.
    k: int
    n: int
    split: Split = Split.NONE
    # If not 0, the divided side is made of this many parts that cannot be cut, such as heads.
    parts: int = 0
    is_head: bool = False
    has_bias: bool = False
    format: Format = INT8

    def can_split(self, tp: int) -> bool:
        if self.split in (Split.NONE, Split.VOCABULARY):
            return True
        parts = self.parts or (self.k if self.split is Split.K else self.n)
        return parts % tp == 0 or (self.split is Split.KV_HEADS and tp % parts == 0)

    def share(self, tp: int) -> "Layer":
        """What one of `tp` GPUs holds."""
        match self.split:
            case Split.NONE:
                return self
            case Split.K:
                return replace(self, k=self.k // tp)
            case Split.KV_HEADS:
                return replace(self, n=self.n // min(tp, self.parts))
            case Split.N | Split.VOCABULARY:
                return replace(self, n=-(-self.n // tp))


@dataclass(frozen=True)
class Model:
    layers: list[Layer]
    # Weights that may be multiplied, but in a way that only the model's code knows.
    unread: list[str] = field(default_factory=list)
    # Why `tp` must be 1, if so.
    unsplittable: str = ""
    # Whether the model's plan is silent on its experts, so that their Split is ours.
    has_unplanned_experts: bool = False


def check_tp(name: str, layers: Sequence[Layer], tp: int) -> None:
    # Blocks repeat, so few layers differ in anything but their name.
    kinds = {replace(layer, name=""): layer for layer in layers}.values()
    obstacle = next((layer for layer in kinds if tp < 1 or not layer.can_split(tp)), None)
    if obstacle is None:
        return
    choices = [n for n in range(1, MAX_COUNT + 1) if all(layer.can_split(n) for layer in kinds)]
    is_attention = obstacle.parts and "att" in obstacle.name
    share = f"the {obstacle.parts} heads of " if is_attention else ""
    raise ArgumentError(
        f"{name} cannot be split {tp} ways, as each GPU needs an equal share of "
        f"{share}{obstacle.name}; tp can be {', '.join(map(str, choices))}"
    )
