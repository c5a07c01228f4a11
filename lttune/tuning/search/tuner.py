"""Tuning one problem: screen, race, check. Nothing here knows any one operation."""

import gc
import statistics
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime
from functools import cache
from itertools import chain, filterfalse, islice
from typing import NamedTuple

from lttune.cache.columns import timestamp
from lttune.cache.entry import Entry
from lttune.core.plan import Fit, Plan
from lttune.core.problem import Problem
from lttune.core.space import Feature, Space
from lttune.errors import CacheWarning, TuningError
from lttune.ops.limits import floor_ms
from lttune.ops.operation import Goal
from lttune.tuning.backends.backend import Backend, Failure, Track
from lttune.tuning.search.adaptive import AdaptiveSearch, search_all
from lttune.tuning.search.experience import Experience, Lesson
from lttune.tuning.search.race import Field, Races, Results, noise
from lttune.tuning.search.screening import Screening

# For the first goal, which is the one that the runtime uses, and for each further one.
_EFFORT, _HEAT_SIZE, _FINAL_SIZE = (1.0, 0.3), (8, 3), (3, 1)
_EXHAUSTIVE_HEAT_SIZE = (32, 8)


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


def _baseline(goal: Goal, space: Space, screening: Screening) -> Plan:
    """What the goal's reader runs untuned: the first hint that fits in the workspace it has."""
    for plan in space.hints if goal.probe_workspace_bytes else ():
        fit = space.fit(plan)
        if fit and fit.workspace_bytes <= goal.probe_workspace_bytes and plan in screening.times:
            return plan
    return screening.default


class _Aim(NamedTuple):
    goal: Goal
    admits: Callable[[Plan], bool]  # Whether a plan meets all its terms.


class _Stage(NamedTuple):
    fields: Sequence[Field]  # One for each goal.
    results: Results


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
        aims: Sequence[_Aim],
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
        for place, (goal, admits) in enumerate(aims):
            search.run(seeds, goal, admits, _EFFORT[1] if place else effort)
        return search.losses()

    def _race(
        self, problem: Problem, track: Track, screening: Screening, aims: Sequence[_Aim]
    ) -> tuple[_Stage, _Stage]:
        """The heat, and the final. The final's fields hold only plans whose output is right."""

        @cache
        def is_right(plan: Plan) -> bool:
            if not (right := track.is_right(plan)):
                message = f"{plan} gave a wrong result on {problem}, and was left out"
                warnings.warn(message, CacheWarning, stacklevel=2)
            return right

        races = Races(track, screening.best_ms, aims[0].goal.load_ms, thorough=self._exhaustive)
        sizes = _EXHAUSTIVE_HEAT_SIZE if self._exhaustive else _HEAT_SIZE
        baselines = [_baseline(aim.goal, track.space, screening) for aim in aims]
        entrants = [
            Field(list(islice(screening.ranked(aim.admits), sizes[place > 0])), baselines[place])
            for place, aim in enumerate(aims)
        ]
        heat = races.heat(entrants)

        # The reference runs here, not sooner: it rests the tensor cores, so the clock recovers.
        finalists = dict.fromkeys(filter(is_right, [screening.default, *baselines]))
        for place, aim in enumerate(aims):
            best = races.contenders(heat, entrants[place])[: _FINAL_SIZE[place > 0]]
            reserves = filterfalse(best.__contains__, screening.ranked(aim.admits))
            finalists |= dict.fromkeys(islice(filter(is_right, chain(best, reserves)), len(best)))
        if not finalists:
            raise TuningError(f"no plan gives the right result on {problem}")
        fields = [
            Field(list(filter(aim.admits, finalists)), baseline)
            for aim, baseline in zip(aims, baselines, strict=True)
        ]
        return _Stage(entrants, heat), _Stage(fields, races.final(fields))

    def tune(self, problem: Problem, goals: Sequence[Goal], known: Sequence[Plan] = ()) -> Tuned:
        """`known` are plans to try besides those that experience suggests."""
        with _collector_paused(), self._backend.open(problem) as track:
            screening, aims = Screening(track), [_Aim(g, self._admission(g)) for g in goals]
            losses = self._search(problem, track.space, screening, aims, known)
            (entrants, heat), (fields, final) = self._race(problem, track, screening, aims)
            entries, leaders = [], []
            for goal, field, entered in zip(goals, fields, entrants, strict=True):
                if field.plans:
                    winner = final.winner(*field, goal.min_gain)
                    fit = track.space.fit(winner) or Fit()
                    entry = self._entry(problem, goal, winner, fit, final, field.default)
                    entries.append(self._with_reach(entry, goals))
                    leaders.append([winner, *heat.ranked(entered.plans)])
        raced = {plan: statistics.median(ms) for plan, ms in (heat.times | final.times).items()}
        results = screening.times | raced | screening.failures
        return Tuned(entries, Lesson(problem, leaders, losses), final.is_disturbed, results)

    def _entry(
        self, problem: Problem, goal: Goal, plan: Plan, fit: Fit, final: Results, default: Plan
    ) -> Entry:
        time_ms = statistics.median(final.times[plan])
        # From ratios within rounds, so that the speed-up is the one that decided the race.
        default_time_ms = time_ms * statistics.median(final.ratios(default, plan))
        return Entry(
            problem,
            plan,
            _rounded(time_ms),
            fit.workspace_bytes,
            goal.role,
            self._backend.origin,
            timestamp(datetime.now(UTC)),
            _rounded(default_time_ms),
            round(noise(final.times[plan]), 4),
        )
