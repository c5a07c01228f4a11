"""The commands that check, present and join caches: `verify`, `report`, `diff` and `merge`."""

import shlex
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import click

from lttune.cache import merging
from lttune.cache.comparison import compare
from lttune.cache.entry import Entry
from lttune.cache.lookup import load
from lttune.cli.output import json_option, note, print_json, printable
from lttune.cli.paths import FILE
from lttune.cli.workload import model_flags, model_options
from lttune.core.dtypes import DEQUANT_DTYPES
from lttune.core.problem import USER_KERNEL
from lttune.core.resources import cache_path
from lttune.core.variant import checked_form
from lttune.errors import ArgumentError
from lttune.ops import GEMM, GEMM_DEQUANT
from lttune.report import differences, documents
from lttune.report.text import counted
from lttune.tuning.backends.live import LiveBackend
from lttune.tuning.verification import UntunedLayer, Verification
from lttune.workloads.request import Request


@click.command()
@click.argument("file")
@model_options
@json_option
def verify(request: Request, file: str, as_json: bool) -> None:
    """Rerun a cache on this GPU, and list the rows that are invalid, wrong, stale or slower.

    Exits with 1 if there are any, so that it can gate a deployment. With --model, it also fails
    if one of the model's layers has no rows.
    """
    if request.model is None and request != Request():
        raise ArgumentError("--dtype, --bias and --scales need --model")
    if not (entries := list(load(file))):
        raise click.ClickException(f"{file} has no rows")
    if sourceless := sum(entry.problem.op == USER_KERNEL for entry in entries):
        entries = [entry for entry in entries if entry.problem.op != USER_KERNEL]
        own = f"{counted(sourceless, 'row')} of your own kernels, which only Kernel.tune can check"
        if not entries:
            raise click.ClickException(f"{file} has nothing but {own}")
        note(f"Left out {own}")
    layers = request.model_layers()
    check = Verification(entries, LiveBackend)
    others = len(entries) - len(check.rows)
    ignored = f"; {others} more serve other machines" if others else ""
    note(f"Checking {len(check.rows)} rows on {check.here.machine}{ignored}")
    untuned = check.untuned(layers)
    if not as_json:
        for layer in untuned:
            click.echo(printable(str(layer)))
    findings = []
    for finding in check.run():
        findings.append(finding)
        if not as_json:
            click.echo(printable(str(finding)))
    command = _tune_command(request, file, check.rows, untuned) if untuned else None
    if as_json:
        print_json(documents.of_verification(check, findings, untuned, command))
    errors = []
    if counts := Counter(finding.verdict for finding in findings):
        kinds = ", ".join(f"{count} {verdict}" for verdict, count in counts.items())
        errors.append(
            f"{counts.total()} of {len(check.rows)} rows failed: {kinds}. "
            "Retune them with `lttune tune --force`"
        )
    if untuned:
        errors.append(
            f"no rows for {len(untuned)} of the model's {counted(len(layers), 'layer')}. "
            f"Add them with: {command}"
        )
    if errors:
        raise click.ClickException("\n".join(errors))
    note(f"All {len(check.rows)} rows are valid, right, current and no slower than the default")
    if layers:
        note(f"Every layer of {request.model} has rows")


def _tune_command(
    request: Request, file: str, rows: Sequence[Entry], untuned: Sequence[UntunedLayer]
) -> str:
    """It asks for rows like those that the cache has, so that these are not tuned again."""
    words = ["lttune", "tune", *model_flags(request)]
    problems = [row.problem for row in rows]
    are_dense_int8 = all(layer.shape.form == checked_form("int8") for layer in untuned)
    ops = {problem.op for problem in problems if problem.dtype == "int8"}
    if are_dense_int8 and ops in ({GEMM.name}, {GEMM_DEQUANT.name}):
        words += ["--op", *ops]
    out_dtypes = {problem.out_dtype for problem in problems} & set(DEQUANT_DTYPES)
    if out_dtypes and DEQUANT_DTYPES[0] not in out_dtypes:
        words += ["--out-dtype", min(out_dtypes)]
    return shlex.join([*words, "-o", file])


@click.command()
@click.argument("file")
@click.option("-o", "--output", type=FILE, required=True, help="The HTML file to write.")
def report(file: str, output: Path) -> None:
    """Plot a cache, ours or Paddle's, on one self-contained HTML page."""
    path = cache_path(file)
    entries = list(load(path))
    from lttune.report.page import write_report  # matplotlib is slow to import.

    write_report(entries, path.name, output)
    note(f"Wrote {output}")


@click.command()
@click.argument("a")
@click.argument("b")
@json_option
def diff(a: str, b: str, as_json: bool) -> None:
    """Compare two caches: rows in only one, changed plans and times.

    If each holds one machine, they are compared shape by shape, even across GPUs and versions.
    """
    comparison = compare(load(a), load(b))
    if as_json:
        print_json(documents.of_comparison(comparison))
    else:
        click.echo(printable("\n".join(differences.lines(comparison))))


@click.command()
@click.argument("a")
@click.argument("others", metavar="B...", nargs=-1, required=True)
@click.option("-o", "--output", type=FILE, required=True, help="The cache to create or add to.")
def merge(a: str, others: tuple[str, ...], output: Path) -> None:
    """Join caches. Of two rows with one key the newer wins.

    If their times of tuning tie, the file named later wins. The output may be one of the inputs,
    and rows that it already has take part.
    """
    merged = merging.merge([cache_path(name) for name in (a, *others)], output)
    note(f"Wrote {output}. Rows kept: {merged.kept}; superseded: {merged.superseded}")
