"""The command that writes a cache's rows for another runtime: `export`."""

from collections.abc import Sequence
from pathlib import Path

import click

from lttune.cache import paddle, paddle_raw
from lttune.cache.entry import Entry
from lttune.cache.lookup import Cache, load
from lttune.cli.inspect import gpu_option, version_option
from lttune.cli.output import note, warn
from lttune.cli.paths import FILE


def _assess(rows: Sequence[Entry], cautions: Sequence[str]) -> None:
    if gain := paddle.gain(rows):
        note(f"At their own M, they run {gain:.3f}x as fast as Paddle does with no file (geomean)")
    for caution in cautions:
        warn(caution)


def write_paddle_file(rows: Sequence[Entry], path: Path) -> None:
    paddle.write_paddle(rows, path)
    note(
        f"Wrote {len(rows)} rows to {path}. Before running Paddle, delete its "
        f"./{paddle_raw.FILE_NAME}, which would override them"
    )
    _assess(rows, paddle.cautions(rows))


def _write_raw_file(cache: Cache, path: Path, gpu: str | None, cublaslt: str | None) -> None:
    chosen = paddle_raw.choices(cache, gpu, cublaslt)
    paddle_raw.write_raw(chosen, path)
    rows = paddle_raw.rows_as_paddle_sees_them(chosen, cache)
    note(
        f"Wrote the algorithms of {len(rows)} rows to {path}. Paddle reads it as "
        f"./{paddle_raw.FILE_NAME}, and must run on {rows[0].origin.machine}"
    )
    losses = paddle.losses(rows, "The faster algorithms do not fit the whole bucket in 4 MiB.")
    _assess(rows, [*losses, *paddle_raw.cautions(chosen)])


@click.command()
@click.argument("file")
@click.option(
    "--format",
    "file_format",
    type=click.Choice(["paddle", "paddle-raw"]),
    default="paddle",
    show_default=True,
    help="Twelve columns for Paddle's runtime, or its raw cache, which can hold faster algorithms.",
)
@click.option("-o", "--output", type=FILE, required=True)
@gpu_option
@version_option
def export(
    file: str, file_format: str, output: Path, gpu: str | None, cublaslt: str | None
) -> None:
    """Write one machine's rows for another runtime. Needs no GPU."""
    cache = load(file)
    if file_format == "paddle-raw":
        _write_raw_file(cache, output, gpu, cublaslt)
    else:
        write_paddle_file(paddle.paddle_rows(cache, gpu, cublaslt), output)
