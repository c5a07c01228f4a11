"""Tuning one problem: screen, race, check. Nothing here knows any one operation."""

import gc
import itertools
import statistics
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime
from functools import cache
from typing import NamedTuple

from lttune.cache.columns import timestamp
from lttune.cache.entry import Entry
from lttune.core.plan import Fit, Plan
from lttune.core.problem import Problem
from lttune.core.space import Space
from lttune.errors import CacheWarning, TuningError
from lttune.ops.operation import Goal
from lttune.tuning.backends.backend import Backend, Failure
from lttune.tuning.search import race
from lttune.tuning.search.adaptive import AdaptiveSearch, search_all
from lttune.tuning.search.experience import Experience, Lesson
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

    def tune(self, problem: Problem, goals: Sequence[Goal], known: Sequence[Plan] = ()) -> Tuned:
        """`known` are plans to try besides those that experience suggests."""
        with _collector_paused(), self._backend.open(problem) as track:
            screening, admissions = Screening(track), [self._admission(goal) for goal in goals]
            losses, novelty = self._experience.losses(problem), self._experience.novelty(problem)
            search = AdaptiveSearch(track.space, screening, losses, novelty)
            if self._exhaustive:
                search_all(track.space, screening, admissions)
            else:
                seeds = [*known, *self._experience.seeds(problem)]
                is_new = self._experience.is_new(problem)
                for place, goal in enumerate(goals):
                    is_unseeded = is_new and not place
                    effort = goal.budget.new_ground if is_unseeded else _EFFORT[place > 0]
                    search.run(seeds, goal, admissions[place], effort)

            @cache
            def is_right(plan: Plan) -> bool:
                if not (right := track.is_right(plan)):
                    message = f"{plan} gave a wrong result on {problem}, and was left out"
                    warnings.warn(message, CacheWarning, stacklevel=2)
                return right

            default = screening.default
            races = race.Races(track, screening.best_ms, goals[0].load_ms)
            sizes = _EXHAUSTIVE_HEAT_SIZE if self._exhaustive else _HEAT_SIZE
            fields = [
                list(itertools.islice(screening.ranked(admits), sizes[place > 0]))
                for place, admits in enumerate(admissions)
            ]
            heat = races.heat(list(dict.fromkeys(itertools.chain(*fields))))
            fields = [heat.ranked(field) for field in fields]
            baselines = [_baseline(goal, track.space, screening) for goal in goals]
            finalists = list(filter(is_right, dict.fromkeys([default, *baselines])))
            for place, (field, admits) in enumerate(zip(fields, admissions, strict=True)):
                if baselines[place] in finalists and heat.is_settled(field, baselines[place]):
                    continue
                in_order = itertools.chain(field, screening.ranked(admits))
                finalists += itertools.islice(filter(is_right, in_order), _FINAL_SIZE[place > 0])
            if not finalists:
                raise TuningError(f"no plan gives the right result on {problem}")
            final = races.final([*finalists, *baselines], default)

            entries = []
            for goal, admits, baseline in zip(goals, admissions, baselines, strict=True):
                if eligible := list(filter(admits, finalists)):
                    winner = final.winner(eligible, baseline, goal.min_gain)
                    fit = track.space.fit(winner) or Fit()
                    entry = self._entry(problem, goal, winner, fit, final, baseline)
                    entries.append(self._with_reach(entry, goals))
        leaders = [[entry.plan, *field] for entry, field in zip(entries, fields, strict=False)]
        raced = {plan: statistics.median(ms) for plan, ms in (heat.times | final.times).items()}
        lesson, results = Lesson(problem, leaders, search.losses()), screening.times | raced
        return Tuned(entries, lesson, final.is_disturbed, results | screening.failures)

    def _entry(
        self, problem: Problem, goal: Goal, plan: Plan, fit: Fit, final: race.Results, default: Plan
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
            round(race.noise(final.times[plan]), 4),
        )
