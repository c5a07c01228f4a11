"""Every row of a cache, in tables."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from lttune.cache.entry import Entry, Source
from lttune.report.groups import Group, grouped, second_choices
from lttune.report.points import Point, points_of
from lttune.report.text import aligned

# Field of a point, heading and format.
_COLUMNS = (
    ("default_us", "default us", "{:.1f}"),
    ("tuned_us", "tuned us", "{:.1f}"),
    ("noise", "noise", "{:.1%}"),
    ("speedup", "speed-up", "{:.2f}x"),
    ("tops", "TOPS", "{:.0f}"),
)


class Table(NamedTuple):
    group: Group
    source: Source
    points: list[Point]
    is_second_choice: bool

    @property
    def title(self) -> str:
        return f"{self.group.operation} on {self.group.machine}, {self.source}"

    def lines(self) -> Iterator[str]:
        """A heading, and then the rows."""
        heading = "M", "K", "N", *(heading for _, heading, _ in _COLUMNS), "plan"
        return aligned(heading, map(_cells, self.points))


def _cells(point: Point) -> list[str]:
    numbers = (point.cell(field, form) for field, _, form in _COLUMNS)
    return [*map(str, point.entry.problem[:3]), *numbers, str(point.entry.plan)]


def tables(entries: Sequence[Entry], cache: Iterable[Entry]) -> list[Table]:
    """One for each machine, source, operation and role. `entries` are among those of `cache`."""
    points, passed_over = points_of(entries, cache), second_choices(entries)
    kept: dict[tuple[Group, Source], list[Point]] = defaultdict(list)
    for group, rows in grouped(entries).items():
        for entry in rows:
            kept[group, entry.origin.source].append(points[entry])
    found = (
        Table(group, source, rows, group in passed_over) for (group, source), rows in kept.items()
    )
    return sorted(found, key=lambda t: (t.group.machine, t.source, t.group.operation, t.group.role))
