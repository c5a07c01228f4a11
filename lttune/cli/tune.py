"""The commands that take a workload: `tune` and `shapes`."""

import time
from pathlib import Path
from typing import Any

import click

from lttune.cache import paddle
from lttune.cache.entry import Settings
from lttune.cache.writing import csv_text
from lttune.cli import values
from lttune.cli.export import write_paddle_file
from lttune.cli.output import note, print_results, progress, rows_option
from lttune.cli.paths import FILE
from lttune.cli.workload import workload_options
from lttune.core.dtypes import DEQUANT_DTYPES
from lttune.core.resources import real_path
from lttune.errors import ArgumentError
from lttune.ops import GEMM, NAMES
from lttune.tuning.options import Options
from lttune.tuning.sweep import Sweep, open_sweep
from lttune.workloads.request import Request

# Of a budget, this much is kept for stopping the workers and printing the table.
_CLOSING_S, _CLOSING_SHARE = 2.0, 0.25


@click.command()
@workload_options
def shapes(request: Request) -> None:
    """Print a workload as CSV, itself a valid --shapes file."""
    header = "M", "K", "N", "dtype", "outDtype", "variant"
    rows = [(shape.m, shape.k, shape.n, *shape.form) for shape in request.shapes()]
    width = len(header) if any(any(row[4:]) for row in rows) else 4
    click.echo(csv_text([header[:width], *(row[:width] for row in rows)]), nl=False)


@click.command()
@workload_options
@click.option(
    "-o",
    "--output",
    type=FILE,
    default="lttune-cache.csv",
    show_default=True,
    help="The cache to write or extend.",
)
@click.option(
    "--paddle", "paddle_file", type=FILE, help="Also write this file for Paddle's runtime."
)
@click.option("--op", type=click.Choice(NAMES), help="Tune this operation alone.")
@click.option(
    "--out-dtype",
    type=click.Choice(DEQUANT_DTYPES),
    default=DEQUANT_DTYPES[0],
    show_default=True,
    help="The output of gemm_dequant, fp8 and int8 experts. Of bf16 and fp16, float32 if asked.",
)
@click.option(
    "--constant-weights/--no-constant-weights",
    default=None,
    help="Tune for calls with constant_weights=True, as layers in vLLM and PyTorch make them.  "
    "[default: on with --model]",
)
@click.option(
    "--workspace",
    type=values.byte_count,
    metavar="SIZE",
    default="32MiB",
    show_default=True,
    help="The most workspace that an algorithm may ask for.",
)
@click.option("--warm", is_flag=True, help="Time with the weights already in L2.")
@click.option("--exhaustive", is_flag=True, help="Time every plan; some seconds a shape.")
@click.option("--force", is_flag=True, help="Retune shapes that the cache already has.")
@click.option("--trials", type=FILE, help="Append every timing to this CSV file (or .csv.gz).")
@click.option("--replay", type=FILE, help="Search the timings of a trials file, without a GPU.")
@click.option(
    "--budget",
    "budget_s",
    type=values.seconds,
    metavar="TIME",
    help="End within this time, such as 5m, with the most valuable shapes done first.",
)
@click.option(
    "--devices",
    type=values.devices,
    metavar="LIST",
    help="Run a worker process on each of these GPUs: 0,1 or all.",
)
@click.option("--ray", metavar="ADDRESS", help="Run a worker on each GPU of this Ray cluster.")
@click.option(
    "--shard",
    type=values.shard,
    metavar="I/N",
    default="1/1",
    help="Tune part I, from 1, of the workload's N parts.",
)
@rows_option
def tune(
    request: Request,
    output: Path,
    paddle_file: Path | None,
    op: str | None,
    constant_weights: bool | None,
    workspace: int,
    warm: bool,
    exhaustive: bool,
    budget_s: float | None,
    rows: bool,
    **choices: Any,
) -> None:
    """Find each shape's fastest plans and cache them.

    Shapes that the cache already has are skipped, so an interrupted run goes on where it stopped.
    """
    started = time.monotonic()
    options = Options(
        Settings(workspace, warm, exhaustive),
        (op,) if op else NAMES,
        constant_weights=bool(request.model) if constant_weights is None else constant_weights,
        deadline=budget_s and started + budget_s - min(_CLOSING_S, _CLOSING_SHARE * budget_s),
        isolated=True,
        **choices,
    )
    _check_files(output, paddle_file, options)
    try:
        with open_sweep(request, output, options) as sweep:
            if paddle_file and len(sweep.pending) > 1:
                raise ArgumentError("--paddle serves one GPU model; use `lttune export --gpu`")
            if paddle_file and not any(p.out_dtype == "int32" for p in sweep.problems):
                raise ArgumentError("--paddle needs int8 GEMMs, which the workload lacks")
            _announce(sweep, output)
            pending = [problem for jobs in sweep.pending.values() for problem in jobs]
            with progress(pending, options.deadline) as advance:
                sweep.run(advance)
    except KeyboardInterrupt:
        raise click.ClickException(f"interrupted. {_going_on(output, options)}") from None
    print_results(sweep.results(), sweep.entries(), str(output), rows)
    note(f"Saved {output} in {time.monotonic() - started:.1f} s")
    if left := sum(map(len, sweep.pending.values())):
        note(f"The budget ended with {left} problems left. {_going_on(output, options)}")
    for reason in sweep.skipped:
        note(f"Skipped {reason}")
    if paddle_file:
        write_paddle_file(paddle.paddle_rows(sweep.machine_entries()), paddle_file)
    if sweep.skipped:
        raise click.ClickException(f"{len(sweep.skipped)} of {len(pending)} problems were skipped")


def _check_files(output: Path, paddle_file: Path | None, options: Options) -> None:
    paths = [
        real_path(path) for path in (output, paddle_file, options.trials, options.replay) if path
    ]
    if len(set(paths)) < len(paths):
        raise ArgumentError("-o, --paddle, --trials and --replay must name different files")
    if paddle_file:
        if GEMM.name not in options.ops:
            raise ArgumentError(f"--paddle needs the rows of --op {GEMM.name}")
        if options.shard[1] > 1:
            raise ArgumentError("--paddle needs all shards; `lttune merge` them, then `export`")
        paddle.rows_at(paddle_file)


def _announce(sweep: Sweep, output: Path) -> None:
    for origin, jobs in sweep.pending.items():
        done, count = len(sweep.problems) - len(jobs), sweep.worker_count(origin)
        shared = f", with {count} workers" if count > 1 else ""
        resumed = f"; {done} more are already in {output} (--force retunes them)" if done else ""
        note(f"Tuning {len(jobs)} problems on {origin.machine}{shared}{resumed}")


def _going_on(output: Path, options: Options) -> str:
    again = "; --force would start anew" if options.force else "; the same command goes on"
    return f"Every finished shape is in {output}{again}"
