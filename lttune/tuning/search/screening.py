"""Rough times for many plans, comparable with each other although the GPU's clock drifts."""

from collections.abc import Callable, Iterable, Sequence

from lttune.core.plan import Plan
from lttune.errors import TuningError
from lttune.tuning.backends.backend import Failure, Launches, Track

# A burst this long tells plans apart to a few per cent, which is all that screening needs.
_BURST_MS, _MAX_LAUNCHES = 0.04, 3
# What a burst costs on the host, to choose, bind and capture it.
_HOST_MS = 0.1
# The clock moves by no more than this factor during a batch. Beyond it, something else interfered.
_MOST_DRIFT = 1.15
_QUOTED_FAILURES = 3


class Screening:
    def __init__(self, track: Track) -> None:
        self._track = track
        self.times: dict[Plan, float] = {}
        self.failures: dict[Plan, Failure] = {}
        self.spent_ms = 0.0  # Reckoned from the times, so that a replay spends the same.

        for plan in track.space.hints:
            pace_ms = track.screen([plan], Launches(1, 1))[0]
            if not isinstance(pace_ms, Failure):
                break
            self.failures[plan] = pace_ms
        else:
            reasons = list(dict.fromkeys(failure.reason for failure in self.failures.values()))
            raise TuningError(f"no plan runs: {'; '.join(reasons[:_QUOTED_FAILURES])}")
        self.default = self.leader = plan
        self.times[plan] = pace_ms
        self.launches = Launches.lasting(_BURST_MS, pace_ms, _MAX_LAUNCHES)

    def __contains__(self, plan: Plan) -> bool:
        return plan in self.times or plan in self.failures

    @property
    def best_ms(self) -> float:
        return self.times[self.leader]

    def cost_ms(self, time_ms: float) -> float:
        return _HOST_MS + time_ms * (self.launches.timed + self.launches.untimed)

    def runs(self, plan: Plan) -> bool:
        self.time([plan])
        return plan in self.times

    def ranked(self, admits: Callable[[Plan], bool] = bool) -> Iterable[Plan]:
        """The plans that ran, the fastest first. `admits` is asked only as far as is read."""
        return filter(admits, sorted(self.times, key=self.times.__getitem__))

    def time(self, plans: Sequence[Plan], launches: Launches | None = None) -> None:
        """Screen a batch between two runs of the leader, which show how fast the card is now."""
        anchor = self.leader
        first, *results, last = self._track.screen(
            [anchor, *plans, anchor], launches or self.launches
        )
        if isinstance(first, Failure) or isinstance(last, Failure):
            raise TuningError(f"{anchor} ran once, but not again")
        if len(self.times) == 1:
            self.times[anchor] = min(first, last)  # Its first time was a single, cold launch.
        self.spent_ms += 2 * self.cost_ms(first)
        most_ms = _MOST_DRIFT * min(first, last)
        first, last = min(first, most_ms), min(last, most_ms)
        for place, (plan, result) in enumerate(zip(plans, results, strict=True), 1):
            if isinstance(result, Failure):
                self.failures[plan] = result
                continue
            self.spent_ms += self.cost_ms(result)
            anchor_ms = first + (last - first) * place / (len(plans) + 1)
            self.times[plan] = result * self.times[anchor] / anchor_ms
        self.leader = min(self.times, key=self.times.__getitem__)
