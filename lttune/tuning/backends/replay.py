"""The backend that reads its timings from a trials file, so that the search runs without a GPU."""

import itertools
import math
import statistics
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from lttune.cache.entry import Origin, Settings, Source
from lttune.core.dtypes import ITEM_BYTES
from lttune.core.plan import Fit, KernelPlan, LtPlan, Plan
from lttune.core.problem import Problem, checked_size
from lttune.core.space import Axis, Family, Space
from lttune.core.table import Table, open_table, real_number, whole_number
from lttune.errors import FileError
from lttune.ops import NAMES, OPERATIONS, operation_of
from lttune.tuning.backends.backend import Failure, Launches, Stage
from lttune.tuning.backends.trials import (
    OPTIONAL_COLUMNS,
    PLAN_COLUMNS,
    REQUIRED_COLUMNS,
    WRONG_OUTPUT,
)


@dataclass(slots=True)
class _Record:
    """All that a file says of one plan on one problem."""

    fit: Fit
    rank: int
    screen_ms: list[float] = field(default_factory=list)
    race_ms: list[float] = field(default_factory=list)
    failure: str = ""


_Records = dict[Plan, _Record]
_PROBLEM_COLUMNS = ("M", "K", "N", "op", "dtype", "outDtype", "variant")


@cache
def _problem(cells: tuple[str, ...]) -> Problem:
    op, dtype, out_dtype, variant = (cell.strip().lower() for cell in cells[3:])
    for column, value, known in (
        ("op", op, NAMES),
        ("dtype", dtype, [known for name, known in OPERATIONS if name == op]),
        ("outDtype", out_dtype, ITEM_BYTES),
    ):
        if value not in known:
            raise ValueError(f"{column} is {value!r}, not {' or '.join(known)}")
    if variant and not variant.isidentifier():
        raise ValueError(f"variant is {variant!r}, not a name")
    m, k, n = (
        checked_size(name, whole_number(name, c)) for name, c in zip("MKN", cells, strict=False)
    )
    return Problem(m, k, n, op, dtype, out_dtype, variant)


@cache
def _plan(cells: tuple[str, ...]) -> Plan:
    if kernel := cells[0].strip():
        return KernelPlan.parse(kernel, cells[1].strip())
    named = zip(PLAN_COLUMNS.items(), cells[2:], strict=True)
    return LtPlan(**{name: whole_number(column, cell) for (column, name), cell in named})


@cache
def _check_settings(op: str, dtype: str, plan: Plan) -> None:
    if not (groups := OPERATIONS[op, dtype].axis_names(plan)):
        raise ValueError(f"this lttune has no {op} plan of the kind {plan.family!r}")
    if sorted(plan.settings) != (names := sorted(itertools.chain(*groups))):
        raise ValueError(f"params of the kernel {plan.family} must set {', '.join(names)}")


def _waves(cell: str) -> float:
    """0 if unknown, for which cuBLASLt gives -1 and other recorders nothing."""
    return 0 if cell.strip()[:1] in ("", "-") else real_number("waves", cell)


def _named_rows(table: Table) -> Iterator[dict[str, str]]:
    found = {
        c: at
        for c in (*REQUIRED_COLUMNS, *OPTIONAL_COLUMNS)
        if (at := table.position(c)) is not None
    }
    if missing := [column for column in REQUIRED_COLUMNS if column not in found]:
        raise ValueError(f"the header lacks {', '.join(missing)}")
    for row in table.rows():
        row += [""] * (len(table.first_row) - len(row))
        yield OPTIONAL_COLUMNS | {column: row[at] for column, at in found.items()}


def _read(path: Path) -> tuple[dict[Problem, _Records], set[tuple[str, str]]]:
    problems: dict[Problem, _Records] = defaultdict(dict)
    machines = set()
    expected = f"a trials file: it has no header row with {', '.join(REQUIRED_COLUMNS)}"
    with open_table(path, lambda cells: {"m", "k", "n", "us"} <= set(cells), expected) as table:
        for row in _named_rows(table):
            problem = _problem(tuple([row[column] for column in _PROBLEM_COLUMNS]))
            records = problems[problem]
            plan = _plan(tuple([row[column] for column in ("kernel", "params", *PLAN_COLUMNS)]))
            if (record := records.get(plan)) is None:
                _check_settings(problem.op, problem.dtype, plan)
                fit = Fit(whole_number("workspace", row["workspace"]), _waves(row["waves"]))
                record = records[plan] = _Record(fit, -1)
            if record.rank < 0:
                record.rank = whole_number("heuristicRank", row["heuristicRank"])
            machines.add((row["gpu"].strip(), row["cublasLt"].strip()))
            if failure := row["failure"].strip():
                record.failure = failure
            elif time_us := real_number("us", row["us"]):
                is_race = row["stage"].strip().lower() == Stage.RACE
                (record.race_ms if is_race else record.screen_ms).append(time_us / 1e3)
            else:
                raise ValueError("us is 0, but no launch takes no time")
    return problems, machines


def _families(problem: Problem, plans: Iterable[Plan]) -> list[Family]:
    """Rebuild the grids from the values that were recorded."""
    members: dict[str, list[Plan]] = defaultdict(list)
    for plan in plans:
        members[plan.family].append(plan)
    families = []
    for _, kin in sorted(members.items()):
        settings = [plan.settings for plan in kin]
        groups = operation_of(problem).axis_names(kin[0])
        axes = [
            Axis(g, tuple(sorted({tuple([s[n] for n in g]) for s in settings}))) for g in groups
        ]
        # A recording may lack the plainest plan, so every recorded one can stand in for it.
        plainness = {
            axes[0].applied(plan, axes[0].values[0]): [
                abs(s[n]) for g in groups[1:] for n in reversed(g)
            ]
            for plan, s in zip(kin, settings, strict=True)
        }
        families.append(Family(tuple(sorted(plainness, key=plainness.__getitem__)), tuple(axes)))
    return families


class _ReplayTrack:
    def __init__(self, problem: Problem, records: _Records, workspace_bytes: int) -> None:
        self._records = {
            p: r for p, r in records.items() if r.fit.workspace_bytes <= workspace_bytes
        }
        ranks = {plan: record.rank for plan, record in self._records.items() if record.rank >= 0}
        if not ranks:
            raise FileError(
                f"the recording has no default plan for {problem}: no row with a heuristicRank "
                f"of 0 or more fits a workspace of {workspace_bytes} bytes"
            )
        fits = {plan: record.fit for plan, record in self._records.items()}
        self.space = Space(sorted(ranks, key=ranks.__getitem__), _families(problem, fits), fits.get)
        self._samples: dict[Plan, Iterator[float]] = {}

    def screen(self, plans: Sequence[Plan], launches: Launches) -> list[float | Failure]:
        def result(record: _Record | None) -> float | Failure:
            if record is None:
                return Failure("it was not recorded")
            times = record.screen_ms or record.race_ms
            if not times or record.failure not in ("", WRONG_OUTPUT):
                return Failure(record.failure)
            return statistics.median(times)

        return [result(self._records.get(plan)) for plan in plans]

    def race(self, plans: Sequence[Plan], launches: Launches, rounds: int) -> list[list[float]]:
        for plan in plans:
            record = self._records[plan]
            self._samples.setdefault(plan, itertools.cycle(record.race_ms or record.screen_ms))
        return [list(itertools.islice(self._samples[plan], rounds)) for plan in plans]

    def is_right(self, plan: Plan) -> bool:
        return not self._records[plan].failure

    def is_shared(self) -> bool:
        return False

    def move(self) -> None:
        """A plan's recorded times come in order, so the next ones are those of the next place."""


class ReplayBackend:
    def __init__(self, path: Path, settings: Settings) -> None:
        self._problems, machines = _read(path)
        if not machines:
            raise FileError(f"{path} has a header, but no trials")
        if len(machines) > 1:
            names = (Origin(gpu=gpu, cublaslt=version).machine for gpu, version in sorted(machines))
            raise FileError(f"{path} must hold one machine's trials, but has: {'; '.join(names)}")
        ((gpu, cublaslt),) = machines
        if not cublaslt.replace(".", "").isdecimal():
            cublaslt = ""
        # Under a name of their own, replayed rows neither replace measured ones nor run as such.
        gpu = f"replay of {gpu.removeprefix('replay of ') or 'an unnamed GPU'}"
        self.origin = Origin(Source.REPLAYED, gpu, cublaslt, settings)
        self._workspace_bytes = settings.workspace_limit_bytes
        # The ascending M at which each plan was recorded on each layer.
        self._recorded_ms: dict[tuple[Problem, Plan], list[int]] = defaultdict(list)
        for problem in sorted(self._problems):
            layer = problem._replace(m=1)
            for plan in self._problems[problem]:
                self._recorded_ms[layer, plan].append(problem.m)

    @property
    def problems(self) -> list[Problem]:
        return list(self._problems)

    def prepare(self, problems: Sequence[Problem]) -> None:
        pass

    @contextmanager
    def open(self, problem: Problem) -> Iterator[_ReplayTrack]:
        yield _ReplayTrack(problem, self._problems[problem], self._workspace_bytes)

    def fit(self, problem: Problem, plan: Plan) -> Fit | None:
        """An estimate: as on the nearest recorded M, with a workspace that grows with M."""
        if not (ms := self._recorded_ms.get((problem._replace(m=1), plan))):
            return None
        above = bisect_left(ms, problem.m)
        near_m = min(ms[max(0, above - 1) : above + 1], key=lambda m: abs(math.log(m / problem.m)))
        needs = self._problems[problem._replace(m=near_m)][plan].fit
        return Fit(math.ceil(needs.workspace_bytes * max(1, problem.m / near_m)))
