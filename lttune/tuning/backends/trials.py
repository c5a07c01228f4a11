"""The trials file: one row for every timing of a sweep."""

import gzip
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from lttune.cache.columns import Cell
from lttune.cache.entry import Origin
from lttune.cache.writing import append_bytes, check_writable, csv_text, has_content, locked
from lttune.core.plan import Fit, LtPlan, Plan
from lttune.core.problem import Problem
from lttune.errors import FileError, file_errors
from lttune.tuning.backends.backend import Backend, Failure, Launches, Stage, Track

# Column to LtPlan field.
PLAN_COLUMNS = {
    "algoId": "algo_id",
    "tile": "tile",
    "splitK": "split_k",
    "reduction": "reduction",
    "swizzle": "swizzle",
    "customOption": "custom_option",
    "stages": "stages",
    "innerShape": "inner_shape",
    "clusterShape": "cluster_shape",
}
REQUIRED_COLUMNS = (
    "dtype",
    "M",
    "K",
    "N",
    *PLAN_COLUMNS,
    "workspace",
    "waves",
    "heuristicRank",
    "us",
)
# What each further column means when a file lacks it.
OPTIONAL_COLUMNS = {
    "op": "gemm",
    "outDtype": "int32",
    "variant": "",
    "kernel": "",
    "params": "",
    "stage": Stage.SCREEN.value,
    "failure": "",
    "gpu": "",
    "cublasLt": "",
}
Row = list[Cell]
WRONG_OUTPUT = "wrong output"
_HEADER = csv_text([(*REQUIRED_COLUMNS, *OPTIONAL_COLUMNS)]).encode()


def trial_row(
    origin: Origin,
    problem: Problem,
    plan: Plan,
    result: float | Failure,
    stage: Stage = Stage.SCREEN,
    fit: Fit | None = None,
    rank: int = -1,
) -> Row:
    p, fit = problem, fit or Fit()
    attributes = [getattr(plan, field, None) for field in PLAN_COLUMNS.values()]
    kernel = ("", "") if isinstance(plan, LtPlan) else (plan.kernel, plan.params_text)
    us, failure = (
        (None, result.reason) if isinstance(result, Failure) else (round(1e3 * result, 3), "")
    )
    cost = fit.workspace_bytes, round(fit.waves, 3), rank, us
    more = p.op, p.out_dtype, p.variant, *kernel, stage, failure, origin.gpu, origin.cublaslt
    return [p.dtype, p.m, p.k, p.n, *attributes, *cost, *more]


class _RecordedTrack:
    def __init__(self, track: Track, problem: Problem, origin: Origin, rows: list[Row]) -> None:
        self.space, self._track, self._rows = track.space, track, rows
        self._row = partial(trial_row, origin, problem)
        self._ranks = {plan: rank for rank, plan in reversed(list(enumerate(track.space.hints)))}

    def _note(self, plan: Plan, stage: Stage, result: float | Failure) -> None:
        fit, rank = self.space.fit(plan), self._ranks.get(plan, -1)
        self._rows.append(self._row(plan, result, stage, fit, rank))

    def screen(self, plans: Sequence[Plan], launches: Launches) -> list[float | Failure]:
        results = self._track.screen(plans, launches)
        for plan, result in zip(plans, results, strict=True):
            self._note(plan, Stage.SCREEN, result)
        return results

    def race(self, plans: Sequence[Plan], launches: Launches, rounds: int) -> list[list[float]]:
        results = self._track.race(plans, launches, rounds)
        for plan, times in zip(plans, results, strict=True):
            for time_ms in times:
                self._note(plan, Stage.RACE, time_ms)
        return results

    def is_right(self, plan: Plan) -> bool:
        if not (right := self._track.is_right(plan)):
            self._note(plan, Stage.RACE, Failure(WRONG_OUTPUT))
        return right

    def is_shared(self) -> bool:
        return self._track.is_shared()

    def move(self) -> None:
        self._track.move()


class RecordedBackend:
    """Passes everything to a backend, and adds each timing to `rows`."""

    def __init__(self, backend: Backend, rows: list[Row]) -> None:
        self.origin, self._backend, self._rows = backend.origin, backend, rows

    def prepare(self, problems: Sequence[Problem]) -> None:
        self._backend.prepare(problems)

    @contextmanager
    def open(self, problem: Problem) -> Iterator[Track]:
        with self._backend.open(problem) as track:
            yield _RecordedTrack(track, problem, self.origin, self._rows)

    def fit(self, problem: Problem, plan: Plan) -> Fit | None:
        return self._backend.fit(problem, plan)


class TrialsFile:
    def __init__(self, path: Path) -> None:
        check_writable(path)
        self._path, self._is_gzipped = path, path.suffix == ".gz"
        if has_content(path) and not self._has_our_header():
            raise FileError(f"{path} exists and is not a trials file; choose another name")

    def _has_our_header(self) -> bool:
        opener = gzip.open if self._is_gzipped else open
        with file_errors("record trials in", self._path), opener(self._path, "rb") as file:
            try:
                return file.readline(len(_HEADER)) == _HEADER
            except (EOFError, zlib.error, gzip.BadGzipFile):
                return False

    def append(self, rows: Sequence[Row]) -> None:
        with locked(self._path):
            content = (b"" if has_content(self._path) else _HEADER) + csv_text(rows).encode()
            append_bytes(self._path, gzip.compress(content) if self._is_gzipped else content)
