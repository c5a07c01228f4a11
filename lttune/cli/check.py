"""`lttune check`."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path

import click
from rich.console import Console
from rich.progress import Progress

from lttune.check.screen import screen
from lttune.check.text import DEFAULT_TOKENS, MIN_TOKENS
from lttune.cli.output import note, print_json, printable
from lttune.cli.paths import FILE
from lttune.workloads.models.sources import require


@click.command()
@click.argument("model")
@click.option("--text", type=FILE, help="Judge on this UTF-8 text, and not on the built-in one.")
@click.option(
    "--tokens",
    type=click.IntRange(MIN_TOKENS),
    default=DEFAULT_TOKENS,
    show_default=True,
    help="Use at most this many, from the start of the text.",
)
@click.option(
    "--skip",
    multiple=True,
    metavar="NAME",
    help="Keep these layers in float, as convert's skip does. Repeat it for more.",
)
@click.option("--no-rotate", is_flag=True, help="Check what convert makes with rotate=False.")
@click.option("--json", "as_json", is_flag=True, help="Print the findings as JSON.")
def check(
    model: str,
    text: Path | None,
    tokens: int,
    skip: tuple[str, ...],
    no_rotate: bool,
    as_json: bool,
) -> None:
    """Measure what int8 costs a language model in accuracy, and what it gains in speed.

    MODEL is a folder, or a name on the Hugging Face hub. Without a GPU, only the accuracy is
    measured.
    """
    require("lttune check", "torch", "transformers")
    from lttune.check import checking  # PyTorch is optional, and slow to import.

    # Some of transformers' models print.
    with redirect_stdout(sys.stderr), _progress() as progress:
        found = checking.check(
            model, text, most_tokens=tokens, skip=skip, rotate=not no_rotate, progress=progress
        )
    if as_json:
        print_json(found)
    else:
        click.echo(printable(screen(found)))


@contextmanager
def _progress() -> Iterator[Callable[[str, float], None]]:
    """A bar on a terminal, else a line for each stage."""
    console = Console(stderr=True)
    bar = Progress(console=console, transient=True, redirect_stdout=False)
    tasks = {}

    def show(stage: str, share: float) -> None:
        if stage not in tasks:
            tasks[stage] = bar.add_task(stage, total=1)
            # It starts late, as the hub's client has bars of its own.
            bar.start() if console.is_terminal else note(f"{stage}...")
        bar.update(tasks[stage], completed=share)

    try:
        yield show
    finally:
        if console.is_terminal:
            bar.stop()
