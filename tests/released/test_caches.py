"""A cache that a release wrote opens whole."""

import csv
from pathlib import Path

import pytest
from click.testing import CliRunner

import lttune
from lttune.cli import main

SAMPLES = Path(__file__).parents[1] / "data" / "released"


@pytest.fixture(params=sorted(SAMPLES.rglob("cache*.csv")), ids=lambda path: path.name)
def path(request):
    return request.param


def cells_of(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def test_every_row_is_read_and_the_best_are_found(path):
    stored = cells_of(path)
    cache = lttune.load(path)
    assert len(cache) == len(list(cache)) == len(stored)
    for cells in (cells for cells in stored if cells["role"] == "best"):
        shape = tuple(int(cells[size]) for size in "MKN")
        which = {name: cells[name] for name in ("op", "dtype", "variant", "gpu")}
        row = cache.lookup(*shape, **which, out_dtype=cells["outDtype"], cublaslt=cells["cublasLt"])
        assert (row.m, row.k, row.n) == shape
        assert row.time_ms == float(cells["time"])
        assert row.workspace_bytes == int(cells["workspaceSize"])
        assert row.speedup == (float(cells["defaultTime"] or 0) / row.time_ms or None)


def test_a_rewrite_keeps_every_cell(path, tmp_path):
    merged = tmp_path / "merged.csv"
    result = CliRunner().invoke(main, ["merge", str(path), str(path), "-o", str(merged)])
    assert result.exit_code == 0, result.output
    now = cells_of(merged)
    for then in cells_of(path):
        assert any(then.items() <= row.items() for row in now), then
