"""What a sweep asks of one GPU, and the worker that does it in this process."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from lttune.cache.entry import Entry, Origin
from lttune.core.plan import Plan
from lttune.core.problem import Problem
from lttune.errors import TuningError
from lttune.ops.operation import Goal
from lttune.tuning.backends.backend import Backend
from lttune.tuning.backends.trials import RecordedBackend, Row
from lttune.tuning.search.experience import Experience, Lesson
from lttune.tuning.search.tuner import Tuner

# Before each try at a problem. A further one follows if another process disturbed the last.
PAUSES_S = (0.0, 0.2, 1.0)


@dataclass(frozen=True)
class Recipe:
    """How to make a worker, here or in another process."""

    make_backend: Callable[[], Backend]
    exhaustive: bool = False
    keeps_trials: bool = False


@dataclass(frozen=True)
class Job:
    problem: Problem
    goals: Sequence[Goal]
    known: Sequence[Plan] = ()  # The winners of an earlier run on this shape.
    upcoming: Sequence[Problem] = ()  # Those whose kernels to start compiling.
    lessons: Sequence[Lesson] = ()  # Those of all GPUs of this model, since the worker's last job.


@dataclass(frozen=True)
class Outcome:
    entries: Sequence[Entry] = ()
    lesson: Lesson | None = None
    skipped: str = ""  # Why there are no entries.
    trials: Sequence[Row] = ()
    warnings: Sequence[str] = ()
    is_disturbed: bool = False  # Even its last try had erratic timings.


class Worker(Protocol):
    """`start` and `tune` block. If either raises an Error, the worker is of no more use."""

    def start(self) -> Origin: ...

    def tune(self, job: Job) -> Outcome: ...

    def stop(self) -> None:
        """Free the GPU. Another thread may call this to cut `start` or `tune` short."""


class InlineWorker:
    def __init__(self, recipe: Recipe) -> None:
        self._recipe, self._experience = recipe, Experience()
        self._trials: list[Row] = []

    def start(self) -> Origin:
        backend = self._recipe.make_backend()
        if self._recipe.keeps_trials:
            backend = RecordedBackend(backend, self._trials)
        self._backend = backend
        self._tuner = Tuner(backend, self._recipe.exhaustive, self._experience)
        return backend.origin

    def tune(self, job: Job) -> Outcome:
        for lesson in job.lessons:
            self._experience.learn(lesson)
        self._backend.prepare(job.upcoming)
        for pause_s in PAUSES_S:
            time.sleep(pause_s)
            self._trials.clear()
            try:
                tuned = self._tuner.tune(job.problem, job.goals, job.known)
            except TuningError as error:
                return Outcome(skipped=str(error), trials=list(self._trials))
            if not tuned.is_disturbed:
                break
        warnings = []
        if pause_s:
            advice = "they still are: retune it with --force on an idle GPU"
            warnings.append(
                f"the timings of {job.problem} were erratic, as when another process uses the GPU. "
                f"It was measured again, and {advice if tuned.is_disturbed else 'they settled'}"
            )
        return Outcome(
            tuned.entries,
            tuned.lesson,
            trials=list(self._trials),
            warnings=warnings,
            is_disturbed=tuned.is_disturbed,
        )

    def stop(self) -> None:
        pass
