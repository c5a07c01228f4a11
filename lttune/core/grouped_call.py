"""The description of a call that multiplies each row by its own group's weights."""

from typing import NamedTuple

from lttune.core.call import Call
from lttune.core.variant import Variant


class Choices(NamedTuple):
    """The layout of the experts that tokens chose. A slot is one choice of one token."""

    slots: int
    top_k: int
    token_stride: int
    choice_stride: int
    index_bytes: int
    group_count: int


class Schedule(NamedTuple):
    """A rulebook on the GPU: the addresses of the lists in cuda_src/gather/schedule.cuh."""

    first_steps: int = 0
    step_groups: int = 0
    out_rows: int = 0
    in_rows: int = 0


class GroupedCall(NamedTuple):
    first: Call  # The first group's weights and terms, on all rows of x.
    groups: int
    pairs: int
    out_rows: int
    w_group_stride: int
    rules: Schedule | Choices
    is_sorted: bool = False  # Whether the choices come with their sorted form.

    @property
    def dtype(self) -> str:
        return self.first.dtype

    @property
    def out_dtype(self) -> str:
        return self.first.out_dtype

    @property
    def out_shape(self) -> tuple[int, int]:
        return self.out_rows, self.first.channels

    @property
    def is_routed(self) -> bool:
        return isinstance(self.rules, Choices)

    @property
    def choices(self) -> Choices:
        assert isinstance(self.rules, Choices), "a rulebook has none"
        return self.rules

    @property
    def variant(self) -> Variant:
        return Variant(experts=self.groups) if self.is_routed else Variant(groups=self.groups)

    @property
    def usual_rows(self) -> float:
        """Most groups get no more rows than the mean and two deviations."""
        mean = self.pairs / self.groups
        return float(mean + 2 * mean**0.5)
