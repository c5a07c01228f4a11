"""Whether a final's winner still leads where it will run.

A final has one set of buffers, a rested card and little around the GEMM. Each of the three can
decide it: the addresses pick the L2 slices that a small operand lives in, the power limit lowers
the clock after some tens of milliseconds, and a layer's quantising kernel overlaps its GEMM.
"""

import statistics
from collections.abc import Iterable
from itertools import chain
from typing import NamedTuple

from lttune.core.plan import Plan
from lttune.core.problem import Problem
from lttune.tuning.backends.backend import Track
from lttune.tuning.search.race import Races, Results

_PLACES, _ROUNDS = 3, 3
# From this M and this time on, a GEMM meets the power limit, and its buffers are too large for
# their place to matter. Its second race lasts until the clock has come down to that limit.
_POWER_HUNGRY_M, _POWER_HUNGRY_MS, _LOAD_MS = 257, 0.025, 55
# A lead must be this large on average, and may nowhere turn into more than this loss.
_HELD_GAIN, _MOST_LOSS = 0.01, 0.005
# A load that has taken more of a lead than this share goes on to take the rest.
_MOST_TAKEN = 2 / 3
# Neither the buffers nor the load move one plan against another by this much.
_SAFE_GAIN = 0.25


class Lead(NamedTuple):
    plan: Plan
    default: Plan


class Confirmed(NamedTuple):
    gains: dict[Lead, float]  # Of the leads that hold: the share of the default's time saved.
    is_disturbed: bool


def _gain(results: Results, lead: Lead) -> float:
    return results.gain(*lead)[0]


def confirmed(track: Track, problem: Problem, final: Results, leads: Iterable[Lead]) -> Confirmed:
    gains = {lead: [_gain(final, lead)] for lead in leads}
    time_ms, is_disturbed = min(map(min, final.times.values())), False
    is_hungry = problem.m >= _POWER_HUNGRY_M and time_ms >= _POWER_HUNGRY_MS
    for load_ms in (0, _LOAD_MS) if is_hungry and not final.is_loaded else [0] * _PLACES:
        unsure = [
            lead for lead, found in gains.items() if len(found) < 2 or min(found) < _SAFE_GAIN
        ]
        if not unsure:
            break
        track.move()
        results = Races(track, time_ms, load_ms).start(chain(*unsure), _ROUNDS)
        is_disturbed |= results.is_disturbed
        for lead in unsure:
            least = (1 - _MOST_TAKEN) * max(gains[lead]) if load_ms else -_MOST_LOSS
            gains[lead].append(_gain(results, lead))
            if gains[lead][-1] < least:
                del gains[lead]
    means = {lead: statistics.fmean(found) for lead, found in gains.items()}
    return Confirmed({x: mean for x, mean in means.items() if mean > _HELD_GAIN}, is_disturbed)
