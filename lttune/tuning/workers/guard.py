"""The backend of a worker process: it says what it is about to run, in case it never returns."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from lttune.core.plan import Fit, Plan
from lttune.core.problem import Problem
from lttune.tuning.backends.backend import Backend, Failure, Launches, Track


class Running(NamedTuple):
    plans: Sequence[Plan]
    launches: int  # Of all the plans together.


class Probe(NamedTuple):
    """A request to run one plan alone."""

    problem: Problem
    plan: Plan


class Crash(NamedTuple):
    reason: str
    suspects: Sequence[Plan] = ()


class Fault(NamedTuple):
    problem: Problem
    reason: str


class _GuardedTrack:
    def __init__(
        self, track: Track, announce: Callable[[Running], None], left_out: Mapping[Plan, Failure]
    ) -> None:
        self.space, self._track = track.space, track
        self._announce, self._left_out = announce, left_out

    def _starting(self, plans: Sequence[Plan], launches: Launches, rounds: int = 1) -> None:
        self._announce(Running(plans, len(plans) * rounds * (launches.timed + launches.untimed)))

    def screen(self, plans: Sequence[Plan], launches: Launches) -> list[float | Failure]:
        allowed = [plan for plan in plans if plan not in self._left_out]
        self._starting(allowed, launches)
        results = iter(self._track.screen(allowed, launches) if allowed else ())
        return [self._left_out.get(plan) or next(results) for plan in plans]

    def race(self, plans: Sequence[Plan], launches: Launches, rounds: int) -> list[list[float]]:
        self._starting(plans, launches, rounds)
        return self._track.race(plans, launches, rounds)

    def is_right(self, plan: Plan) -> bool:
        self._starting([plan], Launches(2))  # The reference runs too.
        return self._track.is_right(plan)

    def is_shared(self) -> bool:
        return self._track.is_shared()

    def move(self) -> None:
        self._track.move()


class GuardedBackend:
    def __init__(self, backend: Backend, announce: Callable[[Running], None]) -> None:
        self.origin, self._backend, self._announce = backend.origin, backend, announce
        self.faults: Mapping[Plan, Fault] = {}

    def prepare(self, problems: Sequence[Problem]) -> None:
        self._backend.prepare(problems)

    @contextmanager
    def open(self, problem: Problem) -> Iterator[Track]:
        with self._backend.open(problem) as track:
            # The default is what runs without a row, so it must race wherever it works.
            left_out = {
                plan: Failure(fault.reason)
                for plan, fault in self.faults.items()
                if fault.problem == problem or plan not in track.space.hints[:1]
            }
            yield _GuardedTrack(track, self._announce, left_out)

    def fit(self, problem: Problem, plan: Plan) -> Fit | None:
        return self._backend.fit(problem, plan)
