"""A cache as one HTML page that needs no other file. All text from outside passes `escape`."""

import base64
from collections.abc import Iterable, Iterator, Sequence
from html import escape
from importlib.resources import files
from itertools import groupby
from pathlib import Path

from lttune.cache.entry import Entry, Source
from lttune.cache.writing import check_writable, has_content, replace_file
from lttune.errors import FileError, file_errors
from lttune.report import limits, plots
from lttune.report.groups import Group, grouped
from lttune.report.points import Point, summary

# A layer's plots cost about 0.2 s and 70 kB, and a grid of K and N can have thousands of layers.
MAX_PLOTTED_LAYERS = 60
# How a later run knows that a file is a report, and so may be replaced.
_OPENING = '<!DOCTYPE html><html lang="en"><meta name="generator" content="lttune">'
# Field of a point, heading and format.
_COLUMNS = (
    ("default_us", "default µs", "{:.1f}"),
    ("tuned_us", "tuned µs", "{:.1f}"),
    ("speedup", "speed-up", "{:.2f}x"),
    ("tops", "TOPS", "{:.1f}"),
    ("percent_of_limit", "of limit", "{:.0f}%"),
)

Layer = Sequence[Point]


def _row(tag: str, cells: Iterable[str]) -> str:
    return f"<tr>{''.join(f'<{tag}>{escape(cell)}</{tag}>' for cell in cells)}</tr>"


def _layer(points: Layer, plotted: bool) -> Iterator[str]:
    name = f"K = {points[0].entry.k}, N = {points[0].entry.n}"
    yield f"<h3>{name}</h3>"
    if plotted:
        # As an image and not inline, because the ids in different plots would collide.
        image = base64.b64encode(plots.svg(points)).decode()
        yield f'<img alt="Plots against M for {name}" src="data:image/svg+xml;base64,{image}">'
    yield f"<details><summary>Winners: {summary(points)}</summary><table>"
    yield _row("th", ["M", *(heading for _, heading, _ in _COLUMNS), "plan"])
    for point in points:
        numbers = (point.cell(field, form) for field, _, form in _COLUMNS)
        yield _row("td", [str(point.entry.m), *numbers, str(point.entry.plan)])
    yield "</table></details>"


def _cautions(entries: Sequence[Entry]) -> Iterator[str]:
    if any(entry.origin.source is Source.REPLAYED for entry in entries):
        yield "Rows here were replayed from a recording, not measured."
    if any(entry.origin.settings and entry.origin.settings.warm for entry in entries):
        yield "Rows here were timed with warm weights, so they can beat the memory's limit."


def _layers(entries: Sequence[Entry]) -> list[Layer]:
    return [list(map(Point.of, rows)) for _, rows in groupby(entries, lambda e: (e.k, e.n))]


def _body(groups: dict[Group, list[Entry]]) -> Iterator[str]:
    layers = {group: _layers(entries) for group, entries in groups.items()}
    # Groups take turns, so that one with many layers does not use up the others' plots.
    turns = sorted((at, group) for group in groups for at in range(len(layers[group])))
    plotted = set(turns[:MAX_PLOTTED_LAYERS])
    yield "<ul>"
    for number, group in enumerate(groups):
        gains = summary([point for layer in layers[group] for point in layer])
        yield f'<li><a href="#group-{number}">{escape(str(group))}</a><br>{gains}</li>'
    yield "</ul>"
    if len(plotted) < len(turns):
        yield (
            f'<p class="caution">Only {len(plotted)} of {len(turns)} layers are plotted. '
            "The winners of all are listed.</p>"
        )
    for number, (group, entries) in enumerate(groups.items()):
        yield f'<h2 id="group-{number}">{escape(str(group))}</h2>'
        yield f"<p>{escape(limits.explanation(entries[0]))}</p>"
        yield from (f'<p class="caution">{caution}</p>' for caution in _cautions(entries))
        for at, layer in enumerate(layers[group]):
            yield from _layer(layer, (at, group) in plotted)


def page(entries: Iterable[Entry], name: str) -> str:
    # A file's name need not be valid Unicode.
    title = escape(f"lttune report: {name}".encode(errors="replace").decode())
    style = files(__package__).joinpath("page.css").read_text(encoding="utf-8")
    lines = (
        _OPENING,
        '<meta charset="utf-8"><meta name="viewport" content="width=device-width">',
        f'<link rel="icon" href="data:,"><title>{title}</title><style>\n{style}</style>',
        f"<main><h1>{title}</h1>",
        "<p>M is tokens, K inputs and N outputs. The default is the plan that runs untuned.</p>",
        *_body(grouped(entries)),
        "</main></html>\n",
    )
    return "\n".join(lines)


def write_report(entries: Sequence[Entry], name: str, path: Path) -> None:
    """Write the page of the cache called `name`. Only an earlier report is ever replaced."""
    check_writable(path)
    if has_content(path):
        with file_errors("read", path), path.open("rb") as file:
            if file.read(len(_OPENING)) != _OPENING.encode():
                raise FileError(f"{path} exists and is not an lttune report; choose another name")
    if not entries:
        raise FileError(f"nothing to report: {name} has no rows")
    replace_file(path, page(entries, name))
