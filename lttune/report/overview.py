"""A cache on one screen: what tuning gained on each layer, in each range of M."""

import statistics
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from lttune.cache.entry import Entry, Origin, Role
from lttune.core.plan import LtPlan
from lttune.core.problem import Problem
from lttune.ops import GEMM, GEMM_DEQUANT
from lttune.report.groups import Group, grouped
from lttune.report.points import Point
from lttune.report.text import counted

# Reading the weights takes a decode step's time, and the arithmetic a prefill's.
_RANGES, _LAST_MS = ("decode", "middle", "prefill"), (32, 512)
_MEASURES = (
    ("over the default", "{:.2f}x"),
    ("over cuBLASLt", "{:.2f}x"),
    ("of the limit", "{:.0f}%"),
)
# With these widths the table fills 80 columns.
_K_WIDTH, _N_WIDTH = 5, 6
_LEGEND = (
    f"Geomeans over M: decode is up to {_LAST_MS[0]}, middle up to {_LAST_MS[1]}, prefill above.",
    "The default runs untuned. cuBLASLt is its own pick for gemm, not dequantised.",
    "The limit is the datasheet's bandwidth or peak rate. A dash is unknown.",
)


class _Figures(NamedTuple):
    entry: Entry
    values: tuple[float | None, ...]  # One for each of the measures.


def _cublaslt_times_us(entries: Iterable[Entry]) -> dict[tuple[Problem, Origin], float | None]:
    """The time of cuBLASLt's own pick, which is `gemm`'s default wherever it has an algorithm."""
    rows = [e for e in entries if e.problem.op == GEMM.name and isinstance(e.plan, LtPlan)]
    rows.sort(key=lambda entry: entry.role is Role.BEST)  # Of a problem's rows, the last counts.
    return {(entry.problem, entry.origin): Point.of(entry).default_us for entry in rows}


def _figures(entry: Entry, cublaslt_us: dict[tuple[Problem, Origin], float | None]) -> _Figures:
    point, problem = Point.of(entry), entry.problem
    if problem.op == GEMM_DEQUANT.name:
        problem = Problem(problem.m, problem.k, problem.n, GEMM.name)
    rival_us = cublaslt_us.get((problem, entry.origin))
    over_cublaslt = rival_us and point.tuned_us and rival_us / point.tuned_us
    return _Figures(entry, (point.speedup, over_cublaslt, point.percent_of_limit))


def _line(label: str, blocks: Iterable[str]) -> str:
    return f"{label:>{_K_WIDTH + 1 + _N_WIDTH}} {'  '.join(blocks)}".rstrip()


def _table_line(label: str, rows: Iterable[_Figures]) -> str:
    known: dict[tuple[int, str], list[float]] = defaultdict(list)
    for entry, values in rows:
        for measure, value in enumerate(values):
            if value:
                known[measure, _RANGES[bisect_left(_LAST_MS, entry.m)]].append(value)

    def cell(measure: int, name: str) -> str:
        values, (_, form) = known[measure, name], _MEASURES[measure]
        return (form.format(statistics.geometric_mean(values)) if values else "-").rjust(len(name))

    return _line(label, (" ".join(cell(at, r) for r in _RANGES) for at in range(len(_MEASURES))))


def _heading() -> list[str]:
    ranges = " ".join(_RANGES)
    return [
        _line("", (title.center(len(ranges)) for title, _ in _MEASURES)),
        _line(f"K {'N':>{_N_WIDTH}}", [ranges] * len(_MEASURES)),
    ]


def _table(group: Group, rows: Sequence[_Figures], most_lines: int) -> Iterator[str]:
    """A title, and a line for each layer. Those that have no room share the last line."""
    title = f"{group.title}: {counted(len(rows), 'shape')}"
    if speedups := [speedup for row in rows if (speedup := row.values[0])]:
        title += f", {statistics.geometric_mean(speedups):.2f}x"
    yield title
    layers = [list(layer) for _, layer in groupby(rows, lambda row: (row.entry.k, row.entry.n))]
    listed = len(layers) if len(layers) <= most_lines else most_lines - 1
    for layer in layers[:listed]:
        yield _table_line(f"{layer[0].entry.k} {layer[0].entry.n:{_N_WIDTH}}", layer)
    if rest := layers[listed:]:
        label = f"{len(rest)} {'more' if listed else 'layers'}"
        yield _table_line(label, (row for layer in rest for row in layer))


def _machine_line(entries: Sequence[Entry]) -> str:
    sources = sorted({entry.origin.source for entry in entries})
    return f"On {entries[0].origin.machine}, {' and '.join(sources)}"


def overview(entries: Sequence[Entry], cache: Iterable[Entry], height: int) -> list[str]:
    """At most `height` lines about `entries`, if that leaves room for one table.

    `cache` holds their `gemm` rows too, which tell how fast cuBLASLt is.
    """
    with_best = {entry.origin.machine for entry in entries if entry.role is Role.BEST}
    in_use = [e for e in entries if e.role is Role.BEST or e.origin.machine not in with_best]
    groups, cublaslt_us = grouped(in_use), _cublaslt_times_us(cache)
    figures = {group: [_figures(e, cublaslt_us) for e in rows] for group, rows in groups.items()}
    layer_counts = {group: len({(e.k, e.n) for e in rows}) for group, rows in groups.items()}

    def needs(shown: Sequence[Group], most_lines: int) -> int:
        tables = sum(1 + min(layer_counts[group], most_lines) for group in shown)
        fixed = len(_heading()) + 1 + len(_LEGEND) + (len(shown) < len(groups))
        return fixed + len({group.machine for group in shown}) + tables

    # First tables give up layers, and only then does the screen give up tables.
    shown = list(groups)[: max(1, height)]
    while len(shown) > 1 and needs(shown, 1) > height:
        shown.pop()
    most_lines = next((n for n in range(height, 1, -1) if needs(shown, n) <= height), 1)

    lines = _heading()
    for machine, kin in groupby(shown, lambda group: group.machine):
        lines.append(_machine_line([e for e in in_use if e.origin.machine == machine]))
        for group in kin:
            lines += _table(group, figures[group], most_lines)
    if left_out := len(groups) - len(shown):
        lines.append(f"And {counted(left_out, 'more table')}; choose with `show --op` or `--gpu`")
    return [*lines, "", *_LEGEND]
