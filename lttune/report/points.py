"""The numbers that a report shows for one row."""

from dataclasses import dataclass

from lttune.cache.entry import Entry
from lttune.report.limits import limit_ms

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

    @classmethod
    def of(cls, entry: Entry) -> "Point":
        limit = limit_ms(entry)
        tuned_us, default_us = _microseconds(entry.time_ms), _microseconds(entry.default_time_ms)
        return cls(entry, tuned_us, default_us, limit and 1e3 * limit)

    @property
    def speedup(self) -> float | None:
        return self.default_us and self.tuned_us and self.default_us / self.tuned_us

    @property
    def tops(self) -> float | None:
        operations = self.entry.problem.operations or None
        return self.tuned_us and operations and operations / self.tuned_us / 1e6

    @property
    def percent_of_limit(self) -> float | None:
        return self.limit_us and self.tuned_us and 100 * self.limit_us / self.tuned_us
