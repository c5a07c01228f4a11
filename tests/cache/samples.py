"""Entries and files for tests."""

import csv
from pathlib import Path

from lttune.cache.entry import Entry, Origin, Role, Settings, Source
from lttune.cache.writing import CacheFile
from lttune.core.plan import LtPlan
from lttune.core.problem import Problem

FORMAT_1 = Path(__file__).parents[1] / "data" / "released" / "cache-format-1.csv"
# A row of each other operation. Only the two GEMMs' times come from a GPU.
OPERATIONS = FORMAT_1.with_name("cache-format-1-operations.csv")
PADDLE_TEXT = "1,512,1024,21,0,0,15,5,6,24,0,0.0085\n64,512,1024,21,1,0,18,0,3,23,4096,0.011\n"

H100 = Origin(Source.MEASURED, "NVIDIA H100", "12.9.1", Settings())
NEWER_H100 = Origin(Source.MEASURED, "NVIDIA H100", "13.1.0", Settings())
A100 = Origin(Source.MEASURED, "NVIDIA A100", "12.9.1", Settings())
EARLY, LATE = "2026-01-01T00:00:00.000000Z", "2026-02-01T00:00:00.000000Z"


def entry(m=1, k=512, n=1024, *, kind=(), **fields):
    """`kind` is the rest of the problem: op, dtype, output dtype and variant."""
    defaults = {"plan": LtPlan(21, tile=15), "time_ms": 0.01, "workspace_bytes": 0}
    defaults |= {"role": Role.BEST, "origin": H100, "tuned_at": EARLY}
    return Entry(Problem(m, k, n, *kind), **defaults | fields)


def dequant(out_dtype="bfloat16", variant=""):
    return "gemm_dequant", "int8", out_dtype, variant


def write_cache(path, entries):
    CacheFile(path).append(entries)
    return path


def read_rows(path=FORMAT_1):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.reader(file))


def write_rows(path, rows, **dialect):
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, **dialect).writerows(rows)
    return path
