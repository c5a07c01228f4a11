"""The commands that tune nothing: `lookup`, `show`, `include-dir` and `doctor`."""

import json

import click

from lttune.cache.columns import to_cells
from lttune.cache.lookup import filtered, load
from lttune.cli.output import json_option, note, print_json, print_results, printable, rows_option
from lttune.core.problem import USER_KERNEL
from lttune.core.resources import data_folder
from lttune.cuda.diagnosis import Finding, diagnose
from lttune.ops import GEMM, NAMES
from lttune.report import documents
from lttune.report.tables import tables
from lttune.vllm.diagnosis import diagnose_vllm

_OPS = click.Choice([*NAMES, USER_KERNEL])
_cache_argument = click.argument("file")
gpu_option = click.option("--gpu", help="Only rows whose GPU has this in its name.")
version_option = click.option(
    "--cublaslt", metavar="VERSION", help="Only rows of this cuBLASLt version."
)


@click.command()
@_cache_argument
@click.argument("m", type=click.IntRange(0))
@click.argument("k", type=click.IntRange(1))
@click.argument("n", type=click.IntRange(1))
@click.option("--op", type=_OPS, default=GEMM.name, show_default=True)
@click.option("--dtype", default="int8", show_default=True, help="The inputs' dtype.")
@click.option("--out-dtype", help="Only rows with this output dtype.")
@click.option("--variant", help="Only rows of this variant, such as bias.")
@gpu_option
@version_option
@click.option(
    "--json", "as_json", is_flag=True, help="Print the row, under the cache's column names."
)
def lookup(
    file: str, m: int, k: int, n: int, as_json: bool, op: str, dtype: str, **filters: str | None
) -> None:
    """Print the row that serves a shape: the smallest tuned M at or above M, else the largest."""
    entry = load(file).lookup(m, k, n, op=op, dtype=dtype, **filters)
    if entry is None:
        narrowed = " that passes the filters" if any(filters.values()) else ""
        raise click.ClickException(f"{file} has no {dtype} {op} row for K={k} N={n}{narrowed}")
    if as_json:
        click.echo(json.dumps(to_cells(entry)))
    else:
        origin = f"{entry.origin.source}, on {entry.origin.machine}"
        click.echo(
            printable(f"{entry.problem}: {entry.plan}; {1e3 * entry.time_ms:.1f} us ({origin})")
        )


@click.command()
@_cache_argument
@click.option("--op", type=_OPS, help="Only rows of this operation.")
@gpu_option
@version_option
@rows_option
@json_option
def show(
    file: str, op: str | None, gpu: str | None, cublaslt: str | None, rows: bool, as_json: bool
) -> None:
    """Sum up a cache, ours or Paddle's. Try: lttune show h100-llama-3.1-8b"""
    cache = load(file)
    entries = [e for e in filtered(cache, gpu, cublaslt) if op in (None, e.problem.op)]
    if not entries:
        note(f"{file} has no rows{' that pass the filters' if op or gpu or cublaslt else ''}")
    if as_json:
        print_json(documents.of_tables(tables(entries, cache)))
    else:
        print_results(entries, cache, file, rows)


@click.command("include-dir")
def include_dir() -> None:
    """Print the folder of lttune.hpp, the C++ loader of a cache."""
    click.echo(data_folder("cuda_src"))


def _shown(finding: Finding) -> bool:
    mark = click.style("ok     ", fg="green") if finding.ok else click.style("missing", fg="red")
    click.echo(f"{mark}  {finding.part:8}  {finding.detail}")
    return finding.ok


@click.command()
def doctor() -> None:
    """Check the GPU, the driver, the libraries and vLLM, and say what to install."""
    parts = [_shown(finding) for finding in diagnose()]
    can_serve = _shown(diagnose_vllm())
    if not all(parts):
        raise click.ClickException(
            "this machine cannot tune or verify; the other commands and tune --replay work"
        )
    if not can_serve:
        raise click.ClickException("vLLM would run without lttune; everything else works")
