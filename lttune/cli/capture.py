"""The command that finds a program's shapes by running it: `capture`."""

from pathlib import Path

import click

from lttune.cache.writing import check_writable, replace_file
from lttune.cli.output import note
from lttune.cli.paths import FILE
from lttune.workloads.capture import capture_shapes


# Options after the program's name are the program's, with or without a `--` before it.
@click.command(context_settings={"allow_interspersed_args": False})
@click.option(
    "-o",
    "--output",
    type=FILE,
    required=True,
    help="The shapes file to write, or an earlier capture to replace.",
)
@click.argument("command", metavar="-- COMMAND...", nargs=-1, required=True)
def capture(output: Path, command: tuple[str, ...]) -> None:
    """Run a program and count its cuBLASLt shapes.

    Child processes count too. End a server with Ctrl-C or SIGTERM. The result is a --shapes file.

    Example: lttune capture -o shapes.csv -- python serve.py
    """
    check_writable(output)
    if failure := capture_shapes(command, output, replace_file, note):
        raise click.ClickException(f"{failure}; {output} has its shapes up to then")
