"""The command that speeds up a program without changing it: `run`."""

import click

from lttune.cli.output import note
from lttune.core.resources import cache_path
from lttune.preload.library import library_path


def _print_library(context: click.Context, _: click.Parameter, is_asked: bool) -> None:
    if is_asked:
        click.echo(library_path())
        context.exit()


# Options after the program's name are the program's, with or without a `--` before it.
@click.command(context_settings={"allow_interspersed_args": False})
@click.option("--cache", metavar="FILE", required=True, help="A cache that was tuned on this GPU.")
@click.option(
    "--print-library",
    is_flag=True,
    is_eager=True,
    expose_value=False,
    callback=_print_library,
    help="Print the library's path, for an LD_PRELOAD of your own, and run nothing.",
)
@click.argument("command", metavar="-- COMMAND...", nargs=-1, required=True)
def run(cache: str, command: tuple[str, ...]) -> None:
    """Run an unchanged program on the cached cuBLASLt algorithms.

    Child processes get them too. At the end, stderr says how many calls were swapped, and why the
    others were not. The exit status is the program's.

    Example: lttune run --cache cache.csv -- python serve.py
    """
    library_path()  # Off Linux this says so, before the import below could fail.
    from lttune.preload.running import run_command

    run_command(cache_path(cache), command, note)
