"""Where timings come from: a GPU, or a recording of one."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from enum import StrEnum
from typing import Protocol

from lttune.cache.entry import Origin
from lttune.core.plan import Fit, Plan
from lttune.core.problem import Problem
from lttune.core.space import Space

_LONG_LAUNCH_MS = 0.3


class Stage(StrEnum):
    SCREEN = "screen"  # A short burst for each of many plans.
    RACE = "race"  # Longer bursts for a few, in turns. Only these times reach the cache.


@dataclass(frozen=True)
class Launches:
    """The length of one burst."""

    timed: int = 1
    untimed: int = 0

    @classmethod
    def lasting(cls, burst_ms: float, launch_ms: float, most: int) -> "Launches":
        """A first launch fetches its code and activations, which only a short kernel notices."""
        is_short = launch_ms < min(2 * burst_ms, _LONG_LAUNCH_MS)
        return cls(max(1, min(most, round(burst_ms / launch_ms))), int(is_short))


@dataclass(frozen=True)
class Failure:
    reason: str


class Track(Protocol):
    """One problem on a backend. Times are milliseconds for one launch."""

    space: Space

    def screen(self, plans: Sequence[Plan], launches: Launches) -> list[float | Failure]:
        """Time one burst of each plan, in this order."""

    def race(self, plans: Sequence[Plan], launches: Launches, rounds: int) -> list[list[float]]:
        """Time one burst of each plan in every round. Returns each plan's times."""

    def is_right(self, plan: Plan) -> bool: ...

    def is_shared(self) -> bool:
        """Whether another process was using the GPU when the problem was opened."""

    def move(self) -> None:
        """Set the problem up again, on other buffers and as a model runs it. Only races follow."""


class Backend(Protocol):
    origin: Origin

    def prepare(self, problems: Sequence[Problem]) -> None:
        """Start to compile what these problems will need, and do not wait for it."""

    def open(self, problem: Problem) -> AbstractContextManager[Track]: ...

    def fit(self, problem: Problem, plan: Plan) -> Fit | None:
        """What a plan would take on a problem, which need not be the one that is being tuned."""
