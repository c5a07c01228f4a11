"""A cache on one screen: what tuning gained on each layer, in each range of M."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby

from lttune.cache.entry import Entry
from lttune.report.groups import Group, grouped, second_choices
from lttune.report.points import Point, points_of
from lttune.report.spread import Spread
from lttune.report.text import counted

# Reading the weights takes a decode step's time, and the arithmetic a prefill's.
_RANGES, _LAST_MS = ("decode", "middle", "prefill"), (32, 512)
# Field of a point, heading and format.
_MEASURES = (
    ("speedup", "over the default", "{:.2f}x"),
    ("speedup_over_cublaslt", "over cuBLASLt", "{:.2f}x"),
    ("percent_of_limit", "of the limit", "{:.0f}%"),
)
# With these widths the table fills 80 columns.
_K_WIDTH, _N_WIDTH = 5, 6
_LEGEND = (
    f"Geomeans over M: decode is up to {_LAST_MS[0]}, middle up to {_LAST_MS[1]}, prefill above.",
    "The default runs untuned. cuBLASLt is its own pick for gemm, not dequantised.",
    "The limit is the datasheet's bandwidth or peak rate. A dash is unknown.",
)


def _line(label: str, blocks: Iterable[str]) -> str:
    return f"{label:>{_K_WIDTH + 1 + _N_WIDTH}} {'  '.join(blocks)}".rstrip()


def _table_line(label: str, rows: Iterable[Point]) -> str:
    ranges: dict[str, list[Point]] = defaultdict(list)
    for point in rows:
        ranges[_RANGES[bisect_left(_LAST_MS, point.entry.m)]].append(point)

    def cell(field: str, form: str, name: str) -> str:
        spread = Spread.of(getattr(point, field) for point in ranges[name])
        return (form.format(spread.geomean) if spread else "-").rjust(len(name))

    blocks = (" ".join(cell(field, form, name) for name in _RANGES) for field, _, form in _MEASURES)
    return _line(label, blocks)


def _heading() -> list[str]:
    ranges = " ".join(_RANGES)
    return [
        _line("", (title.center(len(ranges)) for _, title, _ in _MEASURES)),
        _line(f"K {'N':>{_N_WIDTH}}", [ranges] * len(_MEASURES)),
    ]


def _table(group: Group, rows: Sequence[Point], most_lines: int) -> Iterator[str]:
    """A title, and a line for each layer. Those that have no room share the last line."""
    title = f"{group.title}: {counted(len(rows), 'shape')}"
    if speedup := Spread.of(row.speedup for row in rows):
        title += f", {speedup.geomean:.2f}x"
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
    passed_over = second_choices(entries)
    in_use = [entry for entry in entries if Group.of(entry) not in passed_over]
    groups, points = grouped(in_use), points_of(in_use, cache)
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
            lines += _table(group, [points[entry] for entry in groups[group]], most_lines)
    if left_out := len(groups) - len(shown):
        lines.append(f"And {counted(left_out, 'more table')}; choose with `show --op` or `--gpu`")
    return [*lines, "", *_LEGEND]
