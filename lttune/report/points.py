"""The numbers that a report shows for one row."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from lttune.cache.entry import Entry, Role
from lttune.core.plan import LtPlan
from lttune.core.problem import Problem
from lttune.ops import GEMM, GEMM_DEQUANT
from lttune.report.limits import limit_ms
from lttune.report.spread import Spread
from lttune.report.text import counted

# A time outside a nanosecond to a day is a placeholder, and would wreck a logarithmic axis.
_SHORTEST_US, _LONGEST_US = 1e-3, 1e11


def _microseconds(time_ms: float | None) -> float | None:
    return 1e3 * time_ms if time_ms and _SHORTEST_US <= 1e3 * time_ms <= _LONGEST_US else None


@dataclass(frozen=True)
class Point:
    """None stands for what the file or the table of datasheets does not say."""

    entry: Entry
    tuned_us: float | None
    default_us: float | None
    limit_us: float | None
    cublaslt_us: float | None

    @classmethod
    def of(cls, entry: Entry, cublaslt_us: float | None = None) -> "Point":
        limit = limit_ms(entry)
        tuned_us, default_us = _microseconds(entry.time_ms), _microseconds(entry.default_time_ms)
        return cls(entry, tuned_us, default_us, limit and 1e3 * limit, cublaslt_us)

    @property
    def noise(self) -> float | None:
        return self.entry.noise

    @property
    def speedup(self) -> float | None:
        return self.default_us and self.tuned_us and self.default_us / self.tuned_us

    @property
    def speedup_over_cublaslt(self) -> float | None:
        return self.cublaslt_us and self.tuned_us and self.cublaslt_us / self.tuned_us

    @property
    def tops(self) -> float | None:
        operations = self.entry.problem.operations or None
        return self.tuned_us and operations and operations / self.tuned_us / 1e6

    @property
    def percent_of_limit(self) -> float | None:
        return self.limit_us and self.tuned_us and 100 * self.limit_us / self.tuned_us

    def cell(self, field: str, form: str) -> str:
        """One of its figures in this format, or a dash if that is not known."""
        return "-" if (value := getattr(self, field)) is None else form.format(value)


def points_of(entries: Iterable[Entry], cache: Iterable[Entry]) -> dict[Entry, Point]:
    """`cache` holds their `gemm` rows too, whose default is cuBLASLt's own pick if it has any."""
    rows = [e for e in cache if e.problem.op == GEMM.name and isinstance(e.plan, LtPlan)]
    rows.sort(key=lambda entry: entry.role is Role.BEST)  # Of a problem's rows, the last counts.
    cublaslt_us = {(e.problem, e.origin): _microseconds(e.default_time_ms) for e in rows}

    def point(entry: Entry) -> Point:
        problem = entry.problem
        if problem.op == GEMM_DEQUANT.name:
            problem = Problem(problem.m, problem.k, problem.n, GEMM.name)
        return Point.of(entry, cublaslt_us.get((problem, entry.origin)))

    return {entry: point(entry) for entry in entries}


def summary(points: Sequence[Point]) -> str:
    text = counted(len(points), "shape")
    if speedup := Spread.of(point.speedup for point in points):
        text += (
            f", {speedup.geomean:.3f}x over the default "
            f"(geomean; from {speedup.min:.2f}x to {speedup.max:.2f}x)"
        )
    return text
