"""The commands that check, present and join caches: `verify`, `report`, `diff` and `merge`."""

from collections import Counter
from pathlib import Path

import click

from lttune.cache import merging
from lttune.cache.comparison import compare
from lttune.cache.lookup import load
from lttune.cli.output import json_option, note, print_json, printable
from lttune.cli.paths import FILE
from lttune.core.problem import USER_KERNEL
from lttune.core.resources import cache_path
from lttune.report import differences, documents
from lttune.report.text import counted
from lttune.tuning.backends.live import LiveBackend
from lttune.tuning.verification import Verification


@click.command()
@click.argument("file")
@json_option
def verify(file: str, as_json: bool) -> None:
    """Rerun a cache on this GPU, and list the rows that are invalid, wrong, stale or slower.

    Exits with 1 if there are any, so that it can gate a deployment.
    """
    if not (entries := list(load(file))):
        raise click.ClickException(f"{file} has no rows")
    if sourceless := sum(entry.problem.op == USER_KERNEL for entry in entries):
        entries = [entry for entry in entries if entry.problem.op != USER_KERNEL]
        own = f"{counted(sourceless, 'row')} of your own kernels, which only Kernel.tune can check"
        if not entries:
            raise click.ClickException(f"{file} has nothing but {own}")
        note(f"Left out {own}")
    check = Verification(entries, LiveBackend)
    others = len(entries) - len(check.rows)
    ignored = f"; {others} more serve other machines" if others else ""
    note(f"Checking {len(check.rows)} rows on {check.here.machine}{ignored}")
    findings = []
    for finding in check.run():
        findings.append(finding)
        if not as_json:
            click.echo(printable(str(finding)))
    if as_json:
        print_json(documents.of_verification(check, findings))
    if counts := Counter(finding.verdict for finding in findings):
        kinds = ", ".join(f"{count} {verdict}" for verdict, count in counts.items())
        raise click.ClickException(
            f"{counts.total()} of {len(check.rows)} rows failed: {kinds}. "
            "Retune them with `lttune tune --force`"
        )
    note(f"All {len(check.rows)} rows are valid, right, current and no slower than the default")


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
