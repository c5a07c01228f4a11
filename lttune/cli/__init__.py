"""The `lttune` command. Results go to stdout; progress and warnings to stderr."""

import warnings
from typing import Any

import click

from lttune.cli import capture, check, export, inspect, results, run, tune
from lttune.cli.output import warn
from lttune.errors import ArgumentError, CacheWarning, Error


class _Program(click.Group):
    """Turns lttune's errors into a message and an exit status: 2 for a wrong call, else 1."""

    def invoke(self, ctx: click.Context) -> Any:
        with warnings.catch_warnings():
            warnings.simplefilter("always", CacheWarning)
            warnings.showwarning = lambda message, *_, **__: warn(str(message))
            try:
                return super().invoke(ctx)
            except ArgumentError as error:
                raise click.UsageError(str(error)) from error
            except Error as error:
                raise click.ClickException(str(error)) from error


@click.group(
    cls=_Program,
    commands=[
        *(tune.tune, tune.shapes, capture.capture, run.run, check.check),
        *(inspect.lookup, inspect.show, export.export, inspect.doctor, inspect.include_dir),
        *(results.verify, results.report, results.diff, results.merge),
    ],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(package_name="lttune")
def main() -> None:
    """Find the fastest int8 GEMM for each of a model's shapes, and cache it.

    M is tokens, K inputs and N outputs. Start with: lttune tune --model llama-3.1-8b -o cache.csv
    """
