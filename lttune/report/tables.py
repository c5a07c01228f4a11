"""The table of a cache's rows, and its summary."""

import statistics
from collections.abc import Iterator, Sequence

import pandas as pd

from lttune.cache.entry import Entry, Role
from lttune.report.groups import operation_name
from lttune.report.points import Point
from lttune.report.text import counted

_GROUP = ["machine", "source", "operation", "role"]


def frame(entries: Sequence[Entry]) -> pd.DataFrame:
    """One row for each entry, times in microseconds, NaN where a file does not say."""
    rows = [
        {
            "machine": entry.origin.machine,
            "source": entry.origin.source.value,
            "operation": operation_name(entry),
            "role": entry.role.value,
            "M": entry.m,
            "K": entry.k,
            "N": entry.n,
            "default_us": entry.default_time_ms and 1e3 * entry.default_time_ms,
            "tuned_us": 1e3 * entry.time_ms,
            "noise": entry.noise,
            "speedup": entry.speedup,
            "tops": Point.of(entry).tops,
            "plan": str(entry.plan),
        }
        for entry in entries
    ]
    numbers = dict.fromkeys(("default_us", "noise", "speedup", "tops"), float)
    return pd.DataFrame(rows).astype(numbers).sort_values([*_GROUP, "K", "N", "M"])


def sections(entries: Sequence[Entry]) -> Iterator[tuple[str, pd.DataFrame | None, str]]:
    """A title, a table and a closing line for each machine, operation and role.

    Rows for other readers get the closing line alone, if there are better rows to show.
    """
    if not entries:
        return
    table = frame(entries)
    with_best = set(table.loc[table["role"] == Role.BEST, "machine"])
    for (machine, source, operation, role), rows in table.groupby(_GROUP, sort=False):
        speedups = rows["speedup"].dropna()
        summary = counted(len(rows), "shape")
        if len(speedups):
            mean = statistics.geometric_mean(speedups)
            summary += (
                f", {mean:.3f}x over the default (geomean; "
                f"from {speedups.min():.2f}x to {speedups.max():.2f}x)"
            )
        if role != Role.BEST and machine in with_best:
            yield "", None, f"For {Role(str(role)).reader}: {summary}"
        else:
            yield f"{operation} on {machine}, {source}", rows, summary
