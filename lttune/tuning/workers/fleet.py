"""Keeping a set of workers busy, until the work or the time runs out."""

import time
import warnings
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from lttune.cache.entry import Origin
from lttune.core.problem import Problem
from lttune.errors import CacheWarning, Error, WorkerError
from lttune.tuning.search.experience import REMEMBERED, Lesson
from lttune.tuning.workers.schedule import Schedule, previews
from lttune.tuning.workers.worker import InlineWorker, Job, Outcome, Worker

_Result = TypeVar("_Result")


@dataclass(eq=False)
class _Member:
    name: str
    worker: Worker
    origin: Origin
    place: int  # Among the workers of its origin.
    news: deque[Lesson] = field(default_factory=lambda: deque(maxlen=REMEMBERED))


class Fleet:
    """Workers with one origin, which is a GPU model and a cuBLASLt version, share its problems.

    `deadline` is on the clock of time.monotonic.
    """

    def __init__(self, workers: Mapping[str, Worker], deadline: float | None = None) -> None:
        self._workers, self._deadline = workers, deadline
        self._threads = ThreadPoolExecutor(len(workers))
        self.teams: dict[Origin, list[_Member]] = defaultdict(list)
        self._alive = len(workers)

    def close(self) -> None:
        with ThreadPoolExecutor(len(self._workers)) as threads:
            list(threads.map(lambda worker: worker.stop(), self._workers.values()))
        self._threads.shutdown()

    def _submit(self, worker: Worker, work: Callable[..., _Result], *args: Any) -> Future[_Result]:
        if not isinstance(worker, InlineWorker):
            return self._threads.submit(work, *args)
        # Only the caller's thread knows its current GPU, and hears Ctrl-C.
        done: Future[_Result] = Future()
        done.set_result(work(*args))
        return done

    @property
    def _left_s(self) -> float | None:
        return None if self._deadline is None else max(0, self._deadline - time.monotonic())

    @property
    def is_out_of_time(self) -> bool:
        return self._left_s == 0

    def _lose(self, name: str, error: Error) -> None:
        self._alive -= 1
        if not self._alive:
            raise error
        warnings.warn(f"going on without {name}: {error}", CacheWarning, stacklevel=2)

    def start(self) -> None:
        starts = {name: self._submit(w, w.start) for name, w in self._workers.items()}
        late = wait(starts.values(), self._left_s).not_done
        for name, start in starts.items():
            try:
                if start in late:
                    raise WorkerError("the budget ended before the worker had started")
                origin = start.result()
            except Error as error:
                self._lose(name, error)
            else:
                team = self.teams[origin]
                team.append(_Member(name, self._workers[name], origin, len(team)))

    def run(
        self, jobs: Mapping[Origin, Mapping[Problem, Job]]
    ) -> Iterator[tuple[Origin, Problem, Outcome]]:
        """Yield each job's outcome as it ends. Jobs that no time or worker is left for get none."""
        schedules = {
            origin: Schedule(list(jobs[origin]), len(team), in_order=self._deadline is not None)
            for origin, team in self.teams.items()
        }
        idle = [member for team in self.teams.values() for member in team]
        ahead: dict[_Member, list[Problem]] = {}  # For each worker's first job.
        for origin, team in self.teams.items():
            ahead |= dict.fromkeys(team, previews(jobs[origin]))
        busy: dict[Future[Outcome], tuple[_Member, Problem]] = {}

        def hand_out() -> None:
            for member in [] if self.is_out_of_time else list(idle):
                if problem := schedules[member.origin].take(member.place):
                    job = jobs[member.origin][problem]
                    job = replace(job, upcoming=ahead.pop(member, ()), lessons=list(member.news))
                    member.news.clear()
                    idle.remove(member)
                    busy[self._submit(member.worker, member.worker.tune, job)] = member, problem

        while not self.is_out_of_time:
            hand_out()
            if not busy:
                return
            for future in wait(busy, self._left_s, FIRST_COMPLETED).done:
                member, problem = busy.pop(future)
                try:
                    outcome = future.result()
                except Error as error:
                    schedules[member.origin].give_back(member.place, problem)
                    self._lose(member.name, error)
                    continue
                idle.append(member)
                if outcome.lesson:
                    for teammate in self.teams[member.origin]:
                        teammate.news.append(outcome.lesson)
                if not isinstance(member.worker, InlineWorker):
                    hand_out()  # It goes on while the outcome is written to the disk.
                yield member.origin, problem, outcome
