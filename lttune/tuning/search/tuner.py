"""Tuning one problem: search, and hold a contest. Nothing here knows any one operation."""

import gc
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from datetime import UTC, datetime
from functools import cache
from typing import NamedTuple

from lttune.cache.columns import timestamp
from lttune.cache.entry import Entry
from lttune.core.plan import Fit, Plan
from lttune.core.problem import Problem
from lttune.core.space import Feature, Space
from lttune.ops.limits import floor_ms
from lttune.ops.operation import Goal
from lttune.tuning.backends.backend import Backend, Failure
from lttune.tuning.search.adaptive import AdaptiveSearch, search_all
from lttune.tuning.search.contest import Aim, Contest, Pick
from lttune.tuning.search.experience import Experience, Lesson
from lttune.tuning.search.race import noise
from lttune.tuning.search.screening import Screening

# For the first goal, which is the one that the runtime uses, and for each further one: the share of
# the budget, and the sizes of the heat and the final.
_EFFORT, _SIZES, _EXHAUSTIVE_SIZES = (1.0, 0.3), ((6, 2), (2, 1)), ((32, 3), (8, 1))


def _rounded(value: float) -> float:
    return float(f"{value:.5g}")


@contextmanager
def _collector_paused() -> Iterator[None]:
    """A search makes many small objects and few cycles. Looking for those takes 5% of its time."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


class Tuned(NamedTuple):
    entries: list[Entry]  # One for each goal that some plan meets. The first goal always is.
    lesson: Lesson
    is_disturbed: bool
    # Of every plan that was tried: its time from the last stage that it reached, or its failure.
    results: Mapping[Plan, float | Failure]


class Tuner:
    def __init__(self, backend: Backend, exhaustive: bool, experience: Experience) -> None:
        self._backend, self._exhaustive, self._experience = backend, exhaustive, experience

    def _fits_probes(self, goal: Goal, probes: Sequence[Problem], plan: Plan) -> bool:
        fits = (self._backend.fit(probe, plan) for probe in probes)
        return all(fit and fit.workspace_bytes <= goal.probe_workspace_bytes for fit in fits)

    def _admission(self, goal: Goal) -> Callable[[Plan], bool]:
        probes = goal.probes()
        return cache(lambda plan: goal.can_express(plan) and self._fits_probes(goal, probes, plan))

    def _with_reach(self, entry: Entry, goals: Sequence[Goal]) -> Entry:
        """Note for which other problems a winner is valid, and keep its raw form for their reader.

        In that form the reader can take even a winner that its own columns cannot express.
        """
        for goal in goals:
            if goal.checked_for and self._fits_probes(goal, goal.probes(), entry.plan):
                fit = self._backend.fit(entry.problem, entry.plan) or Fit()
                return entry._replace(checked_for=goal.checked_for, raw=fit.raw)
        return entry

    def _search(
        self,
        problem: Problem,
        space: Space,
        screening: Screening,
        aims: Sequence[Aim],
        known: Sequence[Plan],
    ) -> Mapping[Feature, float]:
        """Screen plans for each goal. Returns the losses to learn from."""
        if self._exhaustive:
            search_all(space, screening, [aim.admits for aim in aims])
            return {}
        earlier = self._experience
        search = AdaptiveSearch(space, screening, earlier.losses(problem), earlier.novelty(problem))
        seeds = [*known, *earlier.seeds(problem)]
        effort = aims[0].goal.budget.new_ground if earlier.is_new(problem) else _EFFORT[0]
        if screening.times[screening.default] <= floor_ms(problem, self._backend.origin):
            effort = 0
        for place, aim in enumerate(aims):
            search.run(seeds, aim.goal, aim.admits, _EFFORT[1] if place else effort)
        return search.losses()

    def tune(self, problem: Problem, goals: Sequence[Goal], known: Sequence[Plan] = ()) -> Tuned:
        """`known` are plans to try besides those that experience suggests."""
        sizes = _EXHAUSTIVE_SIZES if self._exhaustive else _SIZES
        lost_gain = 0 if self._exhaustive else self._experience.lost_gain(problem)
        goals = [replace(goal, min_gain=max(goal.min_gain, lost_gain)) for goal in goals]
        aims = [Aim(goal, self._admission(goal), *sizes[at > 0]) for at, goal in enumerate(goals)]
        with _collector_paused(), self._backend.open(problem) as track:
            screening = Screening(track)
            losses = self._search(problem, track.space, screening, aims, known)
            standings = Contest(problem, track, screening, self._exhaustive).run(aims)
            found = (self._entry(problem, pick, track.space) for pick in standings.picks)
            entries = [self._with_reach(entry, goals) for entry in found]
            is_disturbed = standings.is_disturbed or track.is_shared()
        leaders = [pick.leaders for pick in standings.picks]
        lesson = Lesson(problem, leaders, losses, standings.picks[0].lost_gain)
        results = screening.times | standings.times_ms | screening.failures
        return Tuned(entries, lesson, is_disturbed, results)

    def _entry(self, problem: Problem, pick: Pick, space: Space) -> Entry:
        time_ms = statistics.median(pick.times_ms)
        return Entry(
            problem,
            pick.plan,
            _rounded(time_ms),
            (space.fit(pick.plan) or Fit()).workspace_bytes,
            pick.goal.role,
            self._backend.origin,
            timestamp(datetime.now(UTC)),
            _rounded(time_ms / (1 - pick.gain)),
            round(noise(pick.times_ms), 4),
        )
