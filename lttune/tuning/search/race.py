"""Deciding among the fastest plans. Only times from the same rounds are ever compared."""

import math
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

from lttune.core.plan import Plan
from lttune.ops.operation import POWER_SWAY
from lttune.tuning.backends.backend import Launches, Track

# A burst is short, so that all the plans of a round meet the same clock. Under load it is longer,
# or the gaps between bursts would rest the card.
_BURST_MS, _LOADED_BURST_MS, _MAX_LAUNCHES = 0.3, 1.2, 16
_HEAT_ROUNDS = 3
_FINAL_ROUNDS, _MAX_FINAL_ROUNDS = 7, 21
# More rounds of longer launches than this would only take the card to its power limit.
_LONGEST_REPEATED_MS = 0.1
# A plan drops out once it trails the leader by this much, over the count of rounds so far.
_HOPELESS = 0.045
# The default stays unless it loses by this much, and by this many standard errors.
_MIN_GAIN, _STANDARD_ERRORS = 0.005, 2
# Launches of this length meet the power limit.
_POWER_LIMITED_MS = 0.05
# A race that was run at that limit needs no room for it, and asks only this much.
_LOADED_GAIN = 0.015
# Another process's turns on the GPU make some bursts this many times longer than the rest, which
# is more than the power limit does. A race is disturbed if over this share of them are.
_DELAYED, _DELAYED_SHARE = 1.75, 0.1
# For normal noise: the standard deviation in median absolute deviations, and the median's
# standard error in those of the mean.
_SIGMA_PER_MAD, _MEDIAN_INEFFICIENCY = 1.4826, 1.2533


def noise(samples: Sequence[float]) -> float:
    """A standard deviation that ignores outliers, over the median."""
    middle = statistics.median(samples)
    return _SIGMA_PER_MAD * statistics.median(abs(s - middle) for s in samples) / middle


class Field(NamedTuple):
    """The plans that race for one goal. If `default` is among them, the others must beat it."""

    plans: Sequence[Plan]
    default: Plan
    min_gain: float = 0  # As in a Goal.


def needed_gain(field: Field, default_ms: float, is_loaded: bool) -> float:
    """The share of the default's time that a plan must save to take its place."""
    rested = POWER_SWAY if default_ms >= _POWER_LIMITED_MS else _MIN_GAIN
    return max(field.min_gain, _LOADED_GAIN if is_loaded else rested)


@dataclass(frozen=True)
class Results:
    """A plan that dropped out has the times of the first rounds only."""

    times: dict[Plan, list[float]]
    is_loaded: bool = False

    @property
    def rounds(self) -> int:
        return max(map(len, self.times.values()))

    @property
    def is_disturbed(self) -> bool:
        delayed = [t > _DELAYED * min(times) for times in self.times.values() for t in times]
        return statistics.fmean(delayed) > _DELAYED_SHARE

    def ratios(self, plan: Plan, other: Plan) -> list[float]:
        return [a / b for a, b in zip(self.times[plan], self.times[other], strict=False)]

    def ranked(self, plans: Sequence[Plan]) -> list[Plan]:
        """By the median of a plan's time over its round's, which takes out the clock's drift."""
        rounds = self.rounds
        whole = (times for times in self.times.values() if len(times) == rounds)
        paces = [statistics.median(times) for times in zip(*whole, strict=True)]

        def score(plan: Plan) -> tuple[int, float]:
            shares = [t / pace for t, pace in zip(self.times[plan], paces, strict=False)]
            return -len(shares), statistics.median(shares)

        return sorted(plans, key=score)

    def gain(self, plan: Plan, default: Plan) -> tuple[float, float]:
        """The share of the default's time that a plan saves, and the margin of error."""
        ratios = self.ratios(plan, default)
        error = _MEDIAN_INEFFICIENCY * noise(ratios) / math.sqrt(len(ratios))
        return 1 - statistics.median(ratios), _STANDARD_ERRORS * error

    def min_gain(self, field: Field) -> float:
        return needed_gain(field, min(self.times[field.default]), self.is_loaded)

    def contenders(self, field: Field) -> list[Plan]:
        """The plans that may yet win, the fastest first."""
        ranked, default = self.ranked(field.plans), field.default
        if default in ranked and len(self.times[default]) >= _HEAT_ROUNDS:
            # Even the luckiest plan may be far from a large lead that it needs.
            needed = self.min_gain(field)
            if needed >= POWER_SWAY and self.gain(ranked[0], default)[0] < needed / 3:
                return [default]
        most = _HOPELESS / self.rounds
        return [plan for plan in ranked if -self.gain(plan, ranked[0])[0] <= most]

    def winner(self, field: Field) -> Plan:
        fastest = self.ranked(field.plans)[0]
        gain, margin = self.gain(fastest, field.default)
        stays = field.default in field.plans and gain <= max(self.min_gain(field), margin)
        return field.default if stays else fastest


class Races:
    """Races among plans that take about `time_ms` a launch. `load_ms` is as in a Goal.

    A plan that cannot win drops out early, unless the races are `thorough` or under load.
    """

    def __init__(
        self, track: Track, time_ms: float, load_ms: float = 0, thorough: bool = False
    ) -> None:
        self._track, self._load_ms, self._drops = track, load_ms, not (thorough or load_ms)
        burst_ms = _BURST_MS if self._drops else _LOADED_BURST_MS
        self._launches = Launches.lasting(burst_ms, time_ms, _MAX_LAUNCHES)
        self._is_brief = self._drops and time_ms > _LONGEST_REPEATED_MS
        self._burst_ms = time_ms * (self._launches.timed + self._launches.untimed)

    def start(self, plans: Iterable[Plan], rounds: int) -> Results:
        plans = list(dict.fromkeys(plans))
        loading_rounds = round(self._load_ms / self._burst_ms / len(plans))
        laps = self._track.race(plans, self._launches, max(rounds, loading_rounds))
        last = {plan: times[-rounds:] for plan, times in zip(plans, laps, strict=True)}
        return Results(last, is_loaded=self._load_ms > 0)

    def _go_on(self, results: Results, plans: Iterable[Plan], rounds: int) -> None:
        """Until these plans have run so many rounds in all."""
        plans = list(dict.fromkeys(plans))
        if more := rounds - results.rounds:
            laps = self._track.race(plans, self._launches, more)
            for plan, times in zip(plans, laps, strict=True):
                results.times[plan] += times

    def contenders(self, results: Results, field: Field) -> list[Plan]:
        return results.contenders(field) if self._drops else results.ranked(field.plans)

    def heat(self, fields: Sequence[Field]) -> Results:
        plans = chain(*(field.plans for field in fields))
        results = self.start(plans, 1 if self._drops else _HEAT_ROUNDS)
        left = [self.contenders(results, field) for field in fields]
        if any(len(plans) > 1 for plans in left):
            self._go_on(results, chain(*left), _HEAT_ROUNDS)
        return results

    def final(self, fields: Sequence[Field]) -> Results:
        """Fresh rounds, free of the luck that picked the plans; more while the outcome is open.

        The defaults run to the end. The first field's is the one whose fate may be open.
        """
        defaults = [field.default for field in fields]
        plans = chain(defaults, *(field.plans for field in fields))
        results = self.start(plans, _HEAT_ROUNDS if self._drops else _FINAL_ROUNDS)
        if self._is_brief:
            return results
        contenders = [self.contenders(results, field) for field in fields]
        left = [*defaults, *chain(*contenders)]
        if any(len(plans) > 1 for plans in contenders):
            self._go_on(results, left, _FINAL_ROUNDS)
        while results.rounds < _MAX_FINAL_ROUNDS:
            gain, margin = results.gain(results.ranked(left)[0], defaults[0])
            if not results.min_gain(fields[0]) < gain <= margin:
                break
            self._go_on(results, left, results.rounds + _FINAL_ROUNDS)
        return results

    def duel(self, plan: Plan, default: Plan) -> Results:
        return self.start([plan, default], _FINAL_ROUNDS)
