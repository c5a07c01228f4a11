"""From the screened plans to each goal's pick: a heat, a check, a final and a confirmation."""

import statistics
import warnings
from collections.abc import Callable, Sequence
from functools import cache
from itertools import chain, filterfalse, islice
from typing import NamedTuple

from lttune.core.plan import Plan
from lttune.core.problem import Problem
from lttune.errors import CacheWarning, TuningError
from lttune.ops.operation import Goal
from lttune.tuning.backends.backend import Track
from lttune.tuning.search.confirmation import Lead, confirmed
from lttune.tuning.search.race import Field, Races, Results, needed_gain
from lttune.tuning.search.screening import Screening

# Screening is not so far off that a plan beyond this factor of the best could win.
_ENTRY_FACTOR = 1.12


class Aim(NamedTuple):
    goal: Goal
    admits: Callable[[Plan], bool]  # Whether a plan meets all its terms.
    heat_size: int
    final_size: int


class Pick(NamedTuple):
    goal: Goal
    plan: Plan
    times_ms: Sequence[float]  # In the final.
    gain: float  # The share of the default's time that it saves, from ratios within rounds.
    lost_gain: float  # That of the final's winner, if its lead did not hold.
    leaders: Sequence[Plan]  # It, and then those that came closest.


class Standings(NamedTuple):
    picks: list[Pick]  # One for each goal that some plan meets.
    times_ms: dict[Plan, float]  # Of every plan that raced.
    is_disturbed: bool


class Contest:
    """If it is `thorough`, no plan drops out early."""

    def __init__(
        self, problem: Problem, track: Track, screening: Screening, thorough: bool
    ) -> None:
        self._problem, self._track = problem, track
        self._screening, self._thorough = screening, thorough

    def _baseline(self, goal: Goal) -> Plan:
        """What the goal's reader runs untuned: the first hint that fits in the workspace it has."""
        space, timed = self._track.space, self._screening.times
        for plan in space.hints if goal.probe_workspace_bytes else ():
            fit = space.fit(plan)
            if fit and fit.workspace_bytes <= goal.probe_workspace_bytes and plan in timed:
                return plan
        return self._screening.default

    def _entrants(self, aim: Aim) -> Field:
        plans = list(islice(self._screening.ranked(aim.admits), aim.heat_size))
        field = Field(plans, self._baseline(aim.goal), aim.goal.min_gain)
        # Times on a rested card say too little about a race under load.
        if self._thorough or aim.goal.load_ms or not plans:
            return field
        times = self._screening.times
        default_ms, best_ms = times[field.default], times[plans[0]]
        # The best of many rough times is too good rather than too bad.
        is_settled = 1 - best_ms / default_ms < needed_gain(field, default_ms, is_loaded=False) / 2
        if is_settled and aim.admits(field.default):
            return field._replace(plans=[field.default])
        return field._replace(plans=[p for p in plans if times[p] <= _ENTRY_FACTOR * best_ms])

    def _is_right(self, plan: Plan) -> bool:
        if not (right := self._track.is_right(plan)):
            message = f"{plan} gave a wrong result on {self._problem}, and was left out"
            warnings.warn(message, CacheWarning, stacklevel=2)
        return right

    def _finalists(self, aims: Sequence[Aim], contenders: Sequence[Field]) -> list[Field]:
        """Only plans whose output is right. The next in the screening replaces one that is not."""
        is_right, screening = cache(self._is_right), self._screening
        defaults = screening.default, *(field.default for field in contenders)
        finalists = dict.fromkeys(filter(is_right, defaults))
        for aim, field in zip(aims, contenders, strict=True):
            best = field.plans[: aim.final_size]
            reserves = filterfalse(best.__contains__, screening.ranked(aim.admits))
            finalists |= dict.fromkeys(islice(filter(is_right, chain(best, reserves)), len(best)))
        if not finalists:
            raise TuningError(f"no plan gives the right result on {self._problem}")
        return [
            field._replace(plans=list(filter(aim.admits, finalists)))
            for aim, field in zip(aims, contenders, strict=True)
        ]

    def run(self, aims: Sequence[Aim]) -> Standings:
        screening = self._screening
        races = Races(self._track, screening.best_ms, aims[0].goal.load_ms, self._thorough)
        entrants = list(map(self._entrants, aims))
        heat = races.heat(entrants)
        # The reference runs here, not sooner: it rests the tensor cores, so the clock recovers.
        contenders = [field._replace(plans=races.contenders(heat, field)) for field in entrants]
        fields = self._finalists(aims, contenders)
        final = races.final(fields)

        leads = {at: Lead(final.winner(f), f.default) for at, f in enumerate(fields) if f.plans}
        # A goal that rules out the default has nothing to fall back on.
        doubted = [
            x for at, x in leads.items() if x.plan != x.default and x.default in fields[at].plans
        ]
        held = confirmed(self._track, self._problem, final, doubted)

        picks = []
        for at, lead in leads.items():
            aim, (won, _) = aims[at], final.gain(*lead)
            is_lost = lead in doubted and lead not in held.gains
            plan, gain = (lead.default, 0) if is_lost else (lead.plan, held.gains.get(lead, won))
            screened = islice(screening.ranked(aim.admits), aim.heat_size)
            leaders = dict.fromkeys([plan, *heat.ranked(entrants[at].plans), *screened])
            picks.append(
                Pick(aim.goal, plan, final.times[plan], gain, won * is_lost, list(leaders))
            )
        raced = {plan: statistics.median(ms) for plan, ms in (heat.times | final.times).items()}
        both = Results({plan: heat.times.get(plan, []) + ms for plan, ms in final.times.items()})
        return Standings(picks, raced, both.is_disturbed or held.is_disturbed)
