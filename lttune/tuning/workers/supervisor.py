"""The worker that tunes in a process of its own, and replaces it when a plan brings it down."""

import threading
from collections import deque
from dataclasses import replace

from lttune.cache.entry import Origin
from lttune.core.plan import Plan
from lttune.core.problem import Problem
from lttune.errors import WorkerError
from lttune.tuning.backends.backend import Failure
from lttune.tuning.backends.trials import trial_row
from lttune.tuning.search.experience import REMEMBERED, Lesson
from lttune.tuning.workers.guard import Crash, Fault, Probe
from lttune.tuning.workers.process import Process
from lttune.tuning.workers.worker import Job, Outcome, Recipe

# A problem is skipped after so many crashes, or so many that no plan could be blamed for.
_MAX_CRASHES, _MAX_UNEXPLAINED = 10, 3
# A GPU that crashes on so many problems in a row, and finishes none of them, is itself at fault.
_MAX_RUINED = 3


class Supervisor:
    """`visible_device` is the process's CUDA_VISIBLE_DEVICES, if it is not to inherit ours."""

    def __init__(self, recipe: Recipe, visible_device: str | None = None) -> None:
        self._recipe, self._visible_device = recipe, visible_device
        self._process: Process | None = None
        self._lock, self._is_stopped = threading.Lock(), False
        self._lessons: deque[Lesson] = deque(maxlen=REMEMBERED)
        self._is_taught = False
        self._faults: dict[Plan, Fault] = {}
        self._ruined = 0

    def _fresh_process(self) -> Process:
        with self._lock:
            if self._is_stopped:
                raise WorkerError("the worker was stopped")
            self._process = process = Process(self._visible_device)
        if isinstance(answer := process.ask(self._recipe), Crash):
            raise WorkerError(f"a worker could not start: {answer.reason}")
        self._origin: Origin = answer
        self._is_taught = False
        return process

    def start(self) -> Origin:
        self._fresh_process()
        return self._origin

    def stop(self) -> None:
        with self._lock:
            self._is_stopped, process = True, self._process
        if process:
            process.kill()

    def _ask(self, request: Job | Probe) -> Outcome | Crash:
        process = self._process or self._fresh_process()
        if isinstance(request, Job) and not self._is_taught:
            request, self._is_taught = replace(request, lessons=list(self._lessons)), True
        answer: Outcome | Crash = process.ask((request, self._faults), request.problem.operations)
        if isinstance(answer, Crash):
            self._process = None
        return answer

    def _culprits(self, problem: Problem, crash: Crash) -> dict[Plan, Fault]:
        """Plans run in batches, and a process can be killed from outside. So each is run alone."""
        answers = {plan: self._ask(Probe(problem, plan)) for plan in dict.fromkeys(crash.suspects)}
        return {
            plan: Fault(problem, answer.reason)
            for plan, answer in answers.items()
            if isinstance(answer, Crash) and answer.suspects
        }

    def tune(self, job: Job) -> Outcome:
        self._lessons.extend(job.lessons)
        found: dict[Plan, Fault] = {}
        crashes = unexplained = 0
        while isinstance(answer := self._ask(job), Crash):
            culprits = self._culprits(job.problem, answer)
            found |= culprits
            self._faults |= culprits
            crashes, unexplained = crashes + 1, unexplained + (not culprits)
            if crashes == _MAX_CRASHES or unexplained == _MAX_UNEXPLAINED:
                answer = Outcome(skipped=f"it crashed {crashes} times; at last, {answer.reason}")
                break
        self._ruined = self._ruined + 1 if crashes and answer.skipped else 0
        if self._ruined == _MAX_RUINED:
            raise WorkerError(f"every problem fails, such as {job.problem}: {answer.skipped}")
        return self._with_faults(answer, found)

    def _with_faults(self, outcome: Outcome, faults: dict[Plan, Fault]) -> Outcome:
        warnings = [
            f"{plan} failed on {fault.problem}, and is left out: {fault.reason}"
            for plan, fault in faults.items()
        ]
        trials = [
            trial_row(self._origin, fault.problem, plan, Failure(fault.reason))
            for plan, fault in faults.items()
            if self._recipe.keeps_trials
        ]
        return replace(
            outcome, warnings=[*warnings, *outcome.warnings], trials=[*outcome.trials, *trials]
        )
