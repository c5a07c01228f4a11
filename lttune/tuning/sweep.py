"""Tuning many problems into a cache, and going on where an earlier run stopped."""

import sys
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path

from lttune.cache.entry import Entry, Origin, Role
from lttune.cache.writing import CacheFile
from lttune.core.dtypes import FP8
from lttune.core.plan import Plan
from lttune.core.problem import Problem, Shape
from lttune.errors import ArgumentError, CacheWarning, SetupError, TuningError
from lttune.ops import OPERATIONS
from lttune.ops.operation import Goal
from lttune.tuning.backends.replay import ReplayBackend
from lttune.tuning.backends.trials import TrialsFile
from lttune.tuning.options import Options
from lttune.tuning.staleness import plan_is_gone
from lttune.tuning.workers import schedule
from lttune.tuning.workers.fleet import Fleet
from lttune.tuning.workers.worker import Job
from lttune.workloads.request import Request

Workload = Request | Sequence[Shape]


def problems_in(workload: Workload, options: Options) -> list[Problem]:
    if not isinstance(workload, Request):
        return options.problems(workload)
    problems = options.problems(workload.shapes())
    if not (workload.model and options.constant_weights):
        return problems
    # Layers have constant weights, and never ask for bare sums.
    served = [p for p in options.problems(workload.served_shapes()) if p.out_dtype != "int32"]
    # But the plug-in's fp8 layers follow vLLM's kernels, where a tile that must start early loses.
    plain = replace(options, constant_weights=False).problems(workload.shapes())
    return [*problems, *served, *(problem for problem in plain if problem.dtype == FP8)]


def _recorded(backend: ReplayBackend, workload: Workload, options: Options) -> list[Problem]:
    """The recording's problems that are in the workload, which by default is all of them."""
    problems = [problem for problem in backend.problems if problem.op in options.ops]
    if not problems:
        raise ArgumentError(f"{options.replay} has no trials of {' or '.join(options.ops)}")
    recorded = dict.fromkeys(problem.shape for problem in problems)
    shapes = workload.shapes(default=list(recorded)) if isinstance(workload, Request) else workload
    # A recording is replayed with the output dtypes and variants that it has.
    wanted = dict.fromkeys(Shape(shape.m, shape.k, shape.n, shape.dtype) for shape in shapes)
    if lacking := [shape for shape in wanted if shape not in recorded]:
        first = lacking[0]
        raise ArgumentError(
            f"{options.replay} lacks {len(lacking)} of the workload's shapes, such as "
            f"M={first.m} K={first.k} N={first.n} in {first.dtype}; "
            "give no workload to replay all that it has"
        )
    return [problem for problem in problems if problem.shape in wanted]


class Sweep:
    """`pending` holds each machine's jobs until `run` has tuned or skipped them.

    `neighbours` are other problems whose rows will be used together with these.
    """

    def __init__(
        self,
        fleet: Fleet,
        problems: Sequence[Problem],
        neighbours: Iterable[Problem],
        file: CacheFile | None,
        trials: TrialsFile | None,
        options: Options,
        recording: ReplayBackend | None,
    ) -> None:
        self._fleet, self._file, self._trials, self._force = fleet, file, trials, options.force
        self._recording, self._needs_idle_gpu = recording, options.needs_idle_gpu
        self._entries = {entry.key: entry for entry in file.tidy()} if file else {}
        self.problems = schedule.shard(schedule.ascending(problems), *options.shard)
        if options.deadline is not None:
            self.problems = schedule.by_value(self.problems)
        # Other shards count too, as their rows will be merged with ours.
        together = {*problems, *neighbours}
        self.pending = {origin: self._jobs(origin, together) for origin in fleet.teams}
        self.skipped: list[str] = []

    def _jobs(self, origin: Origin, together: set[Problem]) -> dict[Problem, Job]:
        earlier = self.machine_entries([origin])
        together = together | {entry.problem for entry in earlier}
        goals: dict[Problem, Sequence[Goal]] = {}
        for key, operation in OPERATIONS.items():
            goals.update(operation.goals([p for p in together if (p.op, p.dtype) == key]))
        pending = dict.fromkeys(
            p for p in self.problems if self._force or not self._is_done(origin, p, goals[p])
        )
        known: dict[Shape, list[Plan]] = defaultdict(list)
        for entry in earlier:
            if entry.problem not in pending and not self._is_gone(entry):
                known[entry.problem.shape].append(entry.plan)
        return {p: Job(p, goals[p], known[p.shape]) for p in pending}

    def _is_done(self, origin: Origin, problem: Problem, goals: Sequence[Goal]) -> bool:
        def row(role: Role) -> Entry | None:
            return self._entries.get((problem, role, origin.gpu, origin.cublaslt))

        rows = [row(goal.role) for goal in goals]
        # A later goal may have had no winner.
        return rows[0] is not None and all(
            row.origin == origin and not self._is_gone(row) and goal.is_met_by(row.checked_for)
            for goal, row in zip(goals, rows, strict=True)
            if row
        )

    def _is_gone(self, entry: Entry) -> bool:
        """A recording still has the plans of its day, so replaying it again would gain nothing."""
        is_recorded = self._recording and self._recording.fit(entry.problem, entry.plan)
        return not is_recorded and plan_is_gone(entry)

    def run(self, on_tuned: Callable[[Sequence[Entry]], None] = lambda _: None) -> None:
        had_work = any(self.pending.values())
        for origin, problem, outcome in self._fleet.run(self.pending):
            if outcome.is_disturbed and self._needs_idle_gpu:
                raise TuningError("the timings are erratic, as when another process uses the GPU")
            del self.pending[origin][problem]
            if outcome.entries:
                on_tuned(self._save(outcome.entries))
            else:
                self.skipped.append(f"{problem} on {origin.machine}: {outcome.skipped}")
            if self._trials and outcome.trials:
                self._trials.append(outcome.trials)
            for message in outcome.warnings:
                warnings.warn(message, CacheWarning, stacklevel=2)
        if not self._fleet.is_out_of_time:
            for origin, jobs in self.pending.items():
                self.skipped += [f"{p} on {origin.machine}: no worker is left" for p in jobs]
                jobs.clear()
        if self._file and had_work:
            self._entries = {entry.key: entry for entry in self._file.tidy()}

    def _save(self, found: Sequence[Entry]) -> list[Entry]:
        entries = [self._with_notes(entry) for entry in found]
        if self._file:
            # The first goal's row marks a problem as done, so it reaches the disk last.
            self._file.append(reversed(entries))
        self._entries.update((entry.key, entry) for entry in entries)
        return entries

    def _with_notes(self, entry: Entry) -> Entry:
        """What a user wrote in columns of their own outlives a retune."""
        earlier = self._entries.get(entry.key)
        return entry._replace(extra=earlier.extra) if earlier else entry

    def worker_count(self, origin: Origin) -> int:
        return len(self._fleet.teams[origin])

    def entries(self) -> list[Entry]:
        """The whole cache, other machines' rows included."""
        return list(self._entries.values())

    def machine_entries(self, origins: Iterable[Origin] = ()) -> list[Entry]:
        """The rows of these machines, by default those of the workers."""
        here = {(origin.gpu, origin.cublaslt) for origin in origins or self._fleet.teams}
        return [e for e in self._entries.values() if (e.origin.gpu, e.origin.cublaslt) in here]

    def results(self) -> list[Entry]:
        """The rows of this workload, whether they were tuned now or earlier."""
        asked = set(self.problems)
        return [entry for entry in self.machine_entries() if entry.problem in asked]


@contextmanager
def open_sweep(
    workload: Workload, path: Path | None, options: Options, neighbours: Iterable[Problem] = ()
) -> Iterator[Sweep]:
    """Check the workload and the files, then start the workers. They stop when the block ends."""
    recording = ReplayBackend(options.replay, options.settings) if options.replay else None
    if recording:
        problems = _recorded(recording, workload, options)
    elif sys.platform == "linux":
        problems = problems_in(workload, options)
    else:
        raise SetupError("tuning needs Linux; on Windows, run it in WSL 2")
    file = CacheFile(path) if path else None
    trials = TrialsFile(options.trials) if options.trials else None
    with options.workers(recording) as workers, closing(Fleet(workers, options.deadline)) as fleet:
        fleet.start()
        yield Sweep(fleet, problems, neighbours, file, trials, options, recording)


def run_sweep(
    shapes: Sequence[Shape], path: Path | None, options: Options, neighbours: Iterable[Problem] = ()
) -> list[Entry]:
    """Return the whole cache. A skipped problem is a warning, unless no other has a row."""
    with open_sweep(shapes, path, options, neighbours) as sweep:
        sweep.run()
    if sweep.skipped and not sweep.results():
        raise TuningError(f"cannot tune {sweep.skipped[0]}")
    for reason in sweep.skipped:
        warnings.warn(f"skipped {reason}", CacheWarning, stacklevel=3)
    return sweep.entries()
