"""Tables, progress and warnings on the terminal. Text from files is never read as markup."""

import json
import math
import shlex
import shutil
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import asdict
from datetime import timedelta

import click
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from lttune.cache.entry import Entry, Source
from lttune.core.problem import Problem
from lttune.report.overview import overview
from lttune.report.points import summary
from lttune.report.tables import Table, tables
from lttune.tuning.workers.schedule import cost

# Of a screen, these are kept for the note that ends `tune` and for the prompt.
_SPARE_LINES = 2
# About what a small problem takes to tune.
_FIRST_GUESS_S = 0.05

rows_option = click.option(
    "--rows", is_flag=True, help="Print every row, as into a pipe, in place of the summary."
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON, and nothing else.")


def printable(text: str) -> str:
    """Keep a file's control characters from driving the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)


def note(message: str) -> None:
    click.echo(printable(message), err=True)


def warn(message: str) -> None:
    note(f"Warning: {message}")


def print_json(document: object) -> None:
    """Dataclasses become objects. JSON has no NaN or infinity, so those become null."""
    valid = json.loads(json.dumps(document, default=asdict), parse_constant=lambda _: None)
    click.echo(json.dumps(valid, indent=2))


def print_results(entries: Sequence[Entry], cache: Iterable[Entry], file: str, rows: bool) -> None:
    """One screen for a person, else every row. `entries` are among those of `cache`."""
    if rows or not sys.stdout.isatty():
        _print_rows(tables(entries, cache))
    elif entries:
        steps = _next_steps(entries, file)
        height = shutil.get_terminal_size().lines - len(steps) - _SPARE_LINES
        click.echo("\n".join(map(printable, [*overview(entries, cache, height), *steps])))


def _next_steps(entries: Sequence[Entry], file: str) -> list[str]:
    name = shlex.quote(f"./{file}" if file.startswith("-") else file)
    if any(entry.origin.source is Source.MEASURED for entry in entries):
        step = f"To use it:  LTTUNE_CACHE={name} python your_program.py"
    else:  # Replayed rows run nowhere, and Paddle's are best retuned.
        step = f"On a GPU:   lttune tune --shapes {name}"
    return ["", step, f"Every row:  lttune show {name} --rows"]


def _print_rows(shown: Iterable[Table]) -> None:
    """Plain aligned text that never wraps or cuts a number, so that it survives a pipe."""
    for table in shown:
        if table.is_second_choice:
            click.echo(f"For {table.group.role.reader}: {summary(table.points)}")
        else:
            heading, *lines = table.lines()
            click.secho(f"\n{printable(table.title)}\n{heading}", bold=True)
            click.echo("\n".join([*lines, summary(table.points)]))


@contextmanager
def progress(
    problems: Sequence[Problem], deadline: float | None
) -> Iterator[Callable[[Sequence[Entry]], None]]:
    """Yield the function to call with each problem's entries: a bar on a terminal, else lines."""
    total, started = sum(map(cost, problems)), time.monotonic()
    count, done = 0, 0.0
    console = Console(stderr=True)
    columns = TextColumn("Tuning"), BarColumn(20), TextColumn("{task.description}", markup=False)
    bar = Progress(*columns, console=console, transient=True)
    task = bar.add_task(f"0/{len(problems)}", total=total)

    def advance(entries: Sequence[Entry]) -> None:
        nonlocal count, done, started
        best = entries[0]
        count, done = count + 1, done + cost(best.problem)
        now = time.monotonic()
        if count == 1:  # Its time is mostly that of the start, which says nothing of the rest.
            started = now - _FIRST_GUESS_S * done
        left_s = min((now - started) * (total - done) / done, (deadline or math.inf) - now)
        left = timedelta(seconds=round(max(0, left_s)))
        status = f"{count}/{len(problems)}, {left} left: {best.problem}"
        if console.is_terminal:
            bar.update(task, completed=done, description=status)
        else:
            note(f"{status}: {1e3 * best.time_ms:.1f} us, {best.speedup:.2f}x, {best.plan}")

    with bar if console.is_terminal else nullcontext():
        yield advance
