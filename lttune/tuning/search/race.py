"""Deciding among the fastest plans. Only times from the same rounds are ever compared."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from lttune.core.plan import Plan
from lttune.ops.operation import POWER_SWAY
from lttune.tuning.backends.backend import Launches, Track

# Long enough that large GEMMs meet the power limit, as they do in a model, where it changes their
# order. Short enough that all the plans of a round meet it alike.
_BURST_MS, _MAX_LAUNCHES = 1.2, 24
_HEAT_ROUNDS = 3
_FINAL_ROUNDS, _MAX_FINAL_ROUNDS = 7, 21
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


@dataclass(frozen=True)
class Results:
    times: dict[Plan, list[float]]
    is_loaded: bool = False

    @property
    def is_disturbed(self) -> bool:
        delayed = [t > _DELAYED * min(times) for times in self.times.values() for t in times]
        return statistics.fmean(delayed) > _DELAYED_SHARE

    def ratios(self, plan: Plan, other: Plan) -> list[float]:
        return [a / b for a, b in zip(self.times[plan], self.times[other], strict=True)]

    def ranked(self, plans: Sequence[Plan]) -> list[Plan]:
        """By the median of a plan's time over its round's, which takes out the clock's drift."""
        paces = [statistics.median(times) for times in zip(*self.times.values(), strict=True)]

        def score(plan: Plan) -> float:
            return float(
                statistics.median(t / p for t, p in zip(self.times[plan], paces, strict=True))
            )

        return sorted(plans, key=score)

    def gain(self, plan: Plan, default: Plan) -> tuple[float, float]:
        """The share of the default's time that a plan saves, and the margin of error."""
        ratios = self.ratios(plan, default)
        error = _MEDIAN_INEFFICIENCY * noise(ratios) / math.sqrt(len(ratios))
        return 1 - statistics.median(ratios), _STANDARD_ERRORS * error

    def min_gain(self, default: Plan) -> float:
        if self.is_loaded:
            return _LOADED_GAIN
        return POWER_SWAY if min(self.times[default]) >= _POWER_LIMITED_MS else _MIN_GAIN

    def is_settled(self, ranked: Sequence[Plan], default: Plan) -> bool:
        """Whether even the luckiest plan is far from the lead that a final would ask of it."""
        if default not in ranked or (needed := self.min_gain(default)) < POWER_SWAY:
            return False
        return self.gain(ranked[0], default)[0] < needed / 3

    def winner(self, finalists: Sequence[Plan], default: Plan, min_gain: float = 0) -> Plan:
        fastest = self.ranked(finalists)[0]
        gain, margin = self.gain(fastest, default)
        stays = default in finalists and gain <= max(min_gain, self.min_gain(default), margin)
        return default if stays else fastest


class Races:
    """Races among plans that take about `time_ms` a launch. `load_ms` is as in a Goal."""

    def __init__(self, track: Track, time_ms: float, load_ms: float = 0) -> None:
        self._track, self._load_ms = track, load_ms
        self._launches = Launches.lasting(_BURST_MS, time_ms, _MAX_LAUNCHES)
        self._burst_ms = time_ms * (self._launches.timed + self._launches.untimed)

    def _start(self, plans: Sequence[Plan], rounds: int) -> Results:
        loading_rounds = round(self._load_ms / self._burst_ms / len(plans))
        laps = self._track.race(plans, self._launches, max(rounds, loading_rounds))
        last = {plan: times[-rounds:] for plan, times in zip(plans, laps, strict=True)}
        return Results(last, is_loaded=self._load_ms > 0)

    def heat(self, plans: Sequence[Plan]) -> Results:
        return self._start(plans, _HEAT_ROUNDS)

    def final(self, plans: Sequence[Plan], default: Plan) -> Results:
        """Fresh rounds, free of the luck that picked the plans; more while the outcome is open."""
        plans = list(dict.fromkeys([default, *plans]))
        results = self._start(plans, _FINAL_ROUNDS)
        while len(results.times[default]) < _MAX_FINAL_ROUNDS:
            gain, margin = results.gain(results.ranked(plans)[0], default)
            if not results.min_gain(default) < gain <= margin:
                break
            laps = self._track.race(plans, self._launches, _FINAL_ROUNDS)
            for plan, times in zip(plans, laps, strict=True):
                results.times[plan] += times
        return results
