"""Writing Paddle's own cache of algorithms, ./cublaslt_algo_caches_from_paddle.

It holds each bucket's algorithm whole, so unlike the twelve columns it can have a cluster shape.
The first line is the version of the CUDA runtime; each other line is a key and eight words.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path

from lttune.cache import buckets, paddle
from lttune.cache.buckets import Layer, Reach, bucket
from lttune.cache.entry import Entry, Role
from lttune.cache.lookup import newest, on_machine
from lttune.cache.writing import check_writable, has_content, replace_file
from lttune.errors import FileError, file_errors

FILE_NAME = "cublaslt_algo_caches_from_paddle"
REMEDY = "run `lttune tune --shapes CACHE -o CACHE --op gemm --force` on the GPU"
# cuBLASLt's numbers for: A transposed, B not, and no epilogue; int8; int32.
_OPERATION, _INT8, _INT32 = (1, 0, 1), 3, 10
_START = re.compile(rb"\d+\s*(\Z|\n-?\d+( \d+){8}\s)")
_START_BYTES = 256

# The row for each bucket, or None where no row is known to fit all of it.
Choices = Mapping[Reach, Entry | None]


def key(m: int, k: int, n: int) -> int:
    """Paddle's hash of the operation and the layouts of A, B, C and D, in signed 64 bits."""
    m, k, n = bucket(m), bucket(k), bucket(n)
    seed, values = 0, list(_OPERATION)
    for dtype, rows, columns in (_INT8, k, n), (_INT8, k, m), (_INT32, n, m), (_INT32, n, m):
        batches, leading_dimension, batch_stride = 1, rows, 0
        values += dtype, batches, rows, columns, leading_dimension, batch_stride
    for value in values:
        seed ^= value + 0x9E3779B9 + (seed << 6) + (seed >> 2)
        seed = (seed + 2**63) % 2**64 - 2**63
    return seed


def _best_for(part: Reach, rows: Iterable[Entry]) -> Entry | None:
    """The nearest bucket's largest M, on the largest layer, where most time is spent."""

    def distance(row: Entry) -> tuple[bool, int, int, int, bool]:
        gap = abs(bucket(row.m) - part.high_m)
        return row.m < part.low_m, gap, -row.m, -row.k * row.n, row.role is not Role.BEST

    fitting = (row for row in rows if row.raw and part.is_within(row.checked_for))
    return min(fitting, key=distance, default=None)


def choices(entries: Iterable[Entry], gpu: str | None, cublaslt: str | None) -> Choices:
    """Every bucket of the tuned layers, as Paddle starts a full search for one that is missing."""
    int8 = (e for e in entries if (e.problem.op, e.problem.dtype) == ("gemm", "int8"))
    rows = newest(on_machine(int8, gpu, cublaslt))
    for_paddle = paddle.tuned_rows(rows)
    if lacking := sum(not row.raw for row in for_paddle):
        raise FileError(
            f"{lacking} of the cache's {len(for_paddle)} rows for Paddle lack their raw algorithm, "
            f"as they were imported, replayed, or last written by an older lttune; {REMEDY}"
        )
    layer_rows: dict[Layer, list[Entry]] = defaultdict(list)
    for row in rows:
        layer_rows[row.k, row.n].append(row)
    reaches = dict.fromkeys(buckets.reaches(row.problem.shape for row in for_paddle).values())
    parts = dict.fromkeys(part for reach in reaches for part in reach.buckets())
    return {
        part: _best_for(part, (row for layer in sorted(part.layers) for row in layer_rows[layer]))
        for part in parts
    }


def rows_as_paddle_sees_them(chosen: Choices, entries: Iterable[Entry]) -> list[Entry]:
    """The chosen rows, with the time of what Paddle runs untuned, in its smaller workspace."""
    untuned_ms = {row.key: row.default_time_ms for row in newest(entries)}
    return [
        row._replace(default_time_ms=untuned_ms.get(row._replace(role=Role.PADDLE).key))
        for row in dict.fromkeys(filter(None, chosen.values()))
    ]


def cautions(chosen: Choices) -> list[str]:
    if not (missing := [part for part, row in chosen.items() if row is None]):
        return []
    return [
        f"{len(missing)} of {len(chosen)} buckets were left out, as no row is known to fit all of "
        f"one, such as {missing[0]}. Paddle will search for these as it runs. If the cache was "
        f"merged from separate sweeps, {REMEDY}."
    ]


def _check_replaceable(path: Path) -> None:
    check_writable(path)
    if has_content(path):
        with file_errors("read", path), path.open("rb") as file:
            if not _START.match(file.read(_START_BYTES)):
                raise FileError(f"{path} exists and is not Paddle's raw cache; choose another name")


def write_raw(chosen: Choices, path: Path) -> None:
    _check_replaceable(path)
    raws = {
        key(part.high_m, row.k, row.n): row.raw for part, row in chosen.items() if row and row.raw
    }
    if not raws:
        raise FileError(f"nothing to write to {path}: no row holds an int8 algorithm for Paddle")
    if len(versions := {raw.cudart for raw in raws.values()}) > 1:
        raise FileError(f"the rows come from different builds of cuBLASLt; {REMEDY}")
    lines = [f"{number} {' '.join(map(str, raw.words))} " for number, raw in sorted(raws.items())]
    replace_file(path, "".join(f"{line}\n" for line in (*versions, *lines)))
