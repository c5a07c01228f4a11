"""Writing the file that Paddle's runtime reads: twelve numbers a row, and nothing else."""

import statistics
from collections.abc import Iterable, Sequence
from pathlib import Path

from lttune.cache import buckets
from lttune.cache.columns import PADDLE_COLUMNS, to_cells
from lttune.cache.entry import Entry, Role, Source
from lttune.cache.lookup import newest, on_machine
from lttune.cache.reading import read
from lttune.cache.writing import check_writable, csv_text, has_content, replace_file
from lttune.core.plan import LtPlan, Plan
from lttune.errors import FileError

# A row loses when the default beats it by more than a race's noise.
_LOSING_SPEEDUP = 0.99
_NO_CLUSTERS = (
    "Paddle's twelve columns cannot hold a cluster shape, which the fastest algorithms use from "
    "Hopper on; its raw cache can (`lttune export --format paddle-raw`)."
)


def can_express(plan: Plan) -> bool:
    return isinstance(plan, LtPlan) and not plan.cluster_shape and not plan.inner_shape


def tuned_rows(
    entries: Iterable[Entry], gpu: str | None = None, cublaslt: str | None = None
) -> list[Entry]:
    """One machine's rows that Paddle's file can hold."""
    rows = [
        entry
        for entry in entries
        if entry.role is Role.PADDLE and entry.problem.dtype == "int8" and can_express(entry.plan)
    ]
    return newest(on_machine(rows, gpu, cublaslt))


def paddle_rows(
    entries: Iterable[Entry], gpu: str | None = None, cublaslt: str | None = None
) -> list[Entry]:
    """The rows for one machine's Paddle file: of each bucket, the one with the largest M.

    Rows that came from such a file all stay, as nobody checked that one can serve for the others.
    """
    kept = {}
    for row in sorted(tuned_rows(entries, gpu, cublaslt), key=lambda row: row.m):
        is_imported = row.origin.source is Source.IMPORTED
        kept[row.k, row.n, is_imported, row.m if is_imported else buckets.bucket(row.m)] = row
    return list(kept.values())


def rows_at(path: Path) -> list[Entry]:
    """The rows that writing to `path` would replace. Raises unless it is free or Paddle's."""
    check_writable(path)
    if not has_content(path):
        return []
    try:
        contents = read(path)
    except FileError:
        contents = None
    if contents is None or contents.is_ours:
        raise FileError(f"{path} exists and is not a Paddle file; choose another name for it")
    return newest(contents.entries)


def write_paddle(rows: Sequence[Entry], path: Path) -> None:
    rows_at(path)
    if not rows:
        raise FileError(f"nothing to write to {path}: no row holds an int8 algorithm for Paddle")
    ascending = map(to_cells, sorted(rows, key=lambda row: (row.k, row.n, row.m)))
    replace_file(path, csv_text([cells[name] for name in PADDLE_COLUMNS] for cells in ascending))


def gain(rows: Sequence[Entry]) -> float | None:
    """The rows' speed-up at their own M, over what Paddle runs with no file: a geomean."""
    speedups = [row.speedup for row in rows if row.speedup]
    return statistics.geometric_mean(speedups) if speedups else None


def losses(rows: Sequence[Entry], cause: str = _NO_CLUSTERS) -> list[str]:
    slowdowns = {
        row.problem: 1 / row.speedup
        for row in rows
        if row.speedup and row.speedup < _LOSING_SPEEDUP
    }
    if not slowdowns:
        return []
    worst = max(slowdowns, key=slowdowns.__getitem__)
    return [
        f"{len(slowdowns)} of {len(rows)} Paddle rows are slower than cuBLASLt's untuned choice, "
        f"at worst {slowdowns[worst]:.2f} times ({worst}). {cause}"
    ]


def _unchecked(rows: Sequence[Entry]) -> list[str]:
    needed = buckets.reaches(row.problem.shape for row in rows)
    risky = [row for row in rows if not needed[row.problem.shape].is_within(row.checked_for)]
    if not risky:
        return []
    first = risky[0].problem
    return [
        f"{len(risky)} of {len(rows)} rows were never checked against all the shapes that share "
        f"their bucket in Paddle, which throws if one does not fit: the row for {first} must also "
        f"serve {needed[first.shape]}. To check them, run "
        "`lttune tune --shapes CACHE -o CACHE --op gemm --paddle FILE` on the GPU."
    ]


def cautions(rows: Sequence[Entry]) -> list[str]:
    """What a user should know before handing these rows to Paddle."""
    found = [*losses(rows), *_unchecked(rows)]
    if any(row.origin.source is Source.REPLAYED for row in rows):
        found.append("These rows were replayed from a recording, not measured; do not deploy them.")
    return found
