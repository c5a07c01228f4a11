"""What earlier problems teach about the next one. It starts empty on every run."""

import math
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from lttune.cache.selection import FEW_TOKENS
from lttune.core.plan import Plan
from lttune.core.problem import Problem
from lttune.core.space import Feature

# Enough to hold all layers at the last few values of M. Keeping all would make a sweep quadratic.
REMEMBERED = 256
_TEACHERS = 3
# The distance of a problem with about three times the M.
_NEAR = 1.1
# A loss on a distant problem counts for this share of itself.
_DISTANT_SHARE = 0.5
# From this M on a GEMM runs in many waves, so the load takes as much from a lead at any M near it.
_MANY_ROWS, _LOST_MARGIN = 2048, 1.25


@dataclass(frozen=True)
class Lesson:
    problem: Problem
    # The fastest plans for each goal, the best first.
    leaders: Sequence[Sequence[Plan]]
    # For each feature, the log of its fastest plan's time over the winner's.
    losses: Mapping[Feature, float]
    lost_gain: float = 0  # A lead over the default that won the final, and then did not hold.


def _is_alike(a: Problem, b: Problem) -> bool:
    return (a.op, a.dtype) == (b.op, b.dtype)


def _distance(a: Problem, b: Problem) -> float:
    sizes = (
        abs(math.log(a.m / b.m)) + 0.5 * abs(math.log(a.n / b.n)) + 0.25 * abs(math.log(a.k / b.k))
    )
    return sizes + 0.3 * (not _is_alike(a, b))


class Experience:
    def __init__(self) -> None:
        self._lessons: deque[Lesson] = deque(maxlen=REMEMBERED)
        self._latest_losses: dict[Feature, float] = {}

    def learn(self, lesson: Lesson) -> None:
        self._lessons.append(lesson)
        self._latest_losses.update(lesson.losses)

    def _nearest(self, problem: Problem) -> list[Lesson]:
        return sorted(self._lessons, key=lambda lesson: _distance(lesson.problem, problem))

    def _same_layer(self, problem: Problem) -> list[Lesson]:
        return [lesson for lesson in self._lessons if lesson.problem[1:] == problem[1:]]

    def lost_gain(self, problem: Problem) -> float:
        """A lead that is too small to hold, as one like it was lost within a doubling of this M."""
        least_m = max(_MANY_ROWS, problem.m / 2)
        near = (x for x in self._same_layer(problem) if least_m <= x.problem.m <= problem.m)
        return _LOST_MARGIN * max((lesson.lost_gain for lesson in near), default=0)

    def is_new(self, problem: Problem) -> bool:
        """Whether no problem like this one has been tuned."""
        return not any(
            _is_alike(lesson.problem, problem) and _distance(lesson.problem, problem) < _NEAR
            for lesson in self._lessons
        )

    def novelty(self, problem: Problem) -> float:
        """The doublings from the nearest tuned M of the same layer, up to 1.

        A search goes on from where its neighbour's ended. So a fine grid of M can share out the
        budget that one with a row for each doubling would get.
        """
        own = max(problem.m, FEW_TOKENS)
        ms = [max(lesson.problem.m, FEW_TOKENS) for lesson in self._same_layer(problem)]
        return min([1.0, *(abs(math.log2(own / m)) for m in ms)])

    def seeds(self, problem: Problem) -> list[Plan]:
        """Many leaders of the nearest problems, then the winners of ever more distant ones."""
        seeds: list[Plan] = []
        for place, lesson in enumerate(self._nearest(problem)):
            is_alike = _is_alike(lesson.problem, problem)
            count = max(1, 6 - place) if is_alike else int(place < _TEACHERS)
            for leaders in lesson.leaders:
                seeds += leaders[:count]
        return list(dict.fromkeys(seeds))

    def losses(self, problem: Problem) -> dict[Feature, float]:
        """How far behind each feature is expected to be."""
        near: dict[Feature, float] = {}
        alike = [lesson for lesson in self._nearest(problem) if _is_alike(lesson.problem, problem)]
        for lesson in alike[:_TEACHERS]:
            for feature, loss in lesson.losses.items():
                near[feature] = min(loss, near.get(feature, loss))
        return {
            feature: _DISTANT_SHARE * loss for feature, loss in self._latest_losses.items()
        } | near
