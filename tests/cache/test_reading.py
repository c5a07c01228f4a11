import subprocess
import sys

import pandas as pd
import pytest

import lttune
from lttune.cache.columns import COLUMNS, PADDLE_COLUMNS
from lttune.cache.entry import Entry, Origin, Role, Settings, Source
from lttune.cache.reading import read
from lttune.core.plan import KernelPlan, LtPlan
from lttune.core.problem import Problem
from lttune.core.resources import data_folder
from lttune.errors import CacheWarning, FileError
from tests.cache.samples import FORMAT_1, OPERATIONS, PADDLE_TEXT, read_rows, write_rows


def with_cell(column, cell, row=1):
    rows = read_rows()
    rows[row][COLUMNS.index(column)] = cell
    return rows


def test_format_1_opens_whole():
    entries = read(FORMAT_1).entries
    origin = Origin(Source.MEASURED, "NVIDIA H100 80GB HBM3", "13.1.0", Settings(2**25))
    kinds = ("gemm", "best"), ("gemm", "paddle"), ("gemm_dequant", "best")
    assert [(e.problem.op, e.role, e.m) for e in entries] == [
        (*kind, m) for kind in kinds for m in (1, 64, 512)
    ]
    assert {e.origin for e in entries} == {origin}
    assert entries[5] == Entry(
        Problem(512, 1024, 2048, "gemm", "int8", "int32"),
        LtPlan(21, tile=17, split_k=1, stages=24),
        time_ms=0.0061173,
        workspace_bytes=0,
        role=Role.PADDLE,
        origin=origin,
        tuned_at="2026-12-25T21:40:27.818331Z",
        default_time_ms=0.0067357,
        noise=0.0019,
        checked_for="M=65..1048576 1024x2048",
    )
    assert entries[6].plan == KernelPlan.of("decode", depth=2, tile_m=8, tile_n=16, warps=8)
    assert (entries[6].problem.out_dtype, entries[6].time_ms) == ("bfloat16", 0.002432)


def test_format_1_holds_the_other_operations():
    entries = read(OPERATIONS).entries
    assert [entry.problem[3:] for entry in entries] == [
        ("gemm", "bfloat16", "bfloat16", ""),
        ("gemm", "float8_e4m3fn", "bfloat16", ""),
        ("gather_gemm_scatter", "float16", "float16", "groups27"),
        ("gather_gemm_scatter", "int8", "bfloat16", "experts128"),
        ("kernel", "float32", "float32", "encode_0123456789abcdef"),
    ]
    assert entries[1].plan == LtPlan(66, tile=12, split_k=1, stages=36, cluster_shape=3)
    assert entries[4].plan == KernelPlan.of("encode", BLOCK=256, SHARE=2)
    assert entries[4].default_time_ms is None


@pytest.mark.parametrize("card", ["h100", "h200"])
def test_a_shipped_cache_is_measured_and_covers_its_models_layers(card):
    cache = lttune.load(data_folder("caches") / f"{card}-llama-3.1-8b.csv")
    assert {e.origin.gpu.split()[1] for e in cache} == {card.upper()}
    assert {e.origin.source for e in cache} == {Source.MEASURED}
    assert sum(e.problem.variant == "constant_weights" for e in cache) == 6 * 37


@pytest.mark.parametrize(
    "text",
    [
        PADDLE_TEXT,
        PADDLE_TEXT.rstrip(),
        PADDLE_TEXT.replace(",", ";").replace(".", ","),
        f"{','.join(PADDLE_COLUMNS)}\n{PADDLE_TEXT}",
        f"Tuned on Monday\n#8,512,1024,21,0,0,15,5,6,24,0,0.5\n{PADDLE_TEXT}",
    ],
)
def test_paddles_file(path, text):
    path.write_text(text)
    contents = read(path)
    assert not contents.is_ours
    assert contents.entries == [
        Entry(Problem(m, 512, 1024), plan, time_ms, workspace, Role.PADDLE, Origin())
        for m, plan, time_ms, workspace in [
            (1, LtPlan(21, tile=15, split_k=5, reduction=6, stages=24), 0.0085, 0),
            (64, LtPlan(21, swizzle=1, tile=18, split_k=0, reduction=3, stages=23), 0.011, 4096),
        ]
    ]


@pytest.mark.parametrize(
    ("first_row", "message"),
    [
        ("1,512,1024,21,0", "12 cells a row, not 5"),
        ("#REF!,512,1024,21,0,0,15,5,6,24,0,0.1", "M is '#REF!'"),
        ("l,512,1024,21,0,0,15,5,6,24,0,0.1", "M is 'l'"),
        ("1,1 024,1024,21,0,0,15,5,6,24,0,0.1", "K is '1 024': .* digit separators"),
    ],
)
def test_a_damaged_first_row_is_not_taken_for_a_title(path, first_row, message):
    path.write_text(f"{first_row}\n{PADDLE_TEXT}")
    with pytest.raises(FileError, match=f"line 1: .*{message}"):
        read(path)


@pytest.mark.parametrize(
    "rows",
    [
        [row[::-1] for row in read_rows()],
        [[name.upper() for name in COLUMNS], *read_rows()[1:]],
        with_cell("source", " Measured "),
        with_cell("time", "4,312E-03"),
        with_cell("tunedAt", "2026-12-26 03:10:27.450304+05:30"),
        with_cell("tunedAt", "2026-12-25T21:40:27.450304"),
        with_cell("params", "warps=8\u00a0tile_n=16  tile_m=8 depth=2", row=7),
    ],
)
def test_a_spreadsheets_copy_reads_the_same(path, rows):
    assert read(write_rows(path, rows, delimiter=";")).entries == read(FORMAT_1).entries


def test_a_copy_by_pandas_reads_the_same(path):
    pd.read_csv(FORMAT_1).to_csv(path, index=False)
    assert read(path).entries == read(FORMAT_1).entries


def test_a_note_in_the_first_column_is_no_comment(path):
    header, first, *_ = read_rows()
    write_rows(path, [["note", *header], ["# a comment"], ["#1 pick", *first]])
    assert [e.extra for e in read(path).entries] == [(("note", "#1 pick"),)]


@pytest.mark.parametrize(
    ("column", "cell", "message"),
    [
        ("M", "0", "M is 0, outside 1 to"),
        ("M", "#VALUE!", "M is '#VALUE!'"),
        ("algoId", "", "algoId is empty"),
        ("clusterShape", "65536", "clusterShape is 65536, outside 0 to 65535"),
        ("time", "nan", "time is 'nan'"),
        ("role", "fastest", "not one of best, paddle"),
        ("kernel", "../decode", "not a kernel's name"),
        ("tunedAt", "01/02/2026", "tunedAt is '01/02/2026'"),
        ("tunedAt", "0001-01-01T00:00+01:00", "tunedAt is '0001"),
        ("format", "2", "upgrade lttune"),
        ("format", "", "cut short"),
    ],
)
def test_a_bad_cell_is_named(path, column, cell, message):
    with pytest.raises(FileError, match=f"cache.csv, line 2: .*{message}"):
        read(write_rows(path, with_cell(column, cell)))


@pytest.mark.parametrize("column", ["algoId", "gpu"])
def test_a_renamed_column_is_named(path, column):
    with pytest.raises(FileError, match=f"line 1: the header lacks {column}$"):
        read(write_rows(path, with_cell(column, "other", row=0)))


def test_a_last_row_cut_anywhere_is_left_out_with_a_warning(path):
    whole, entries = FORMAT_1.read_text().rstrip(), read(FORMAT_1).entries
    for length in range(whole.rindex("\n") + 2, len(whole)):
        path.write_text(whole[:length])
        with pytest.warns(CacheWarning, match="line 10: left out the last row"):
            assert read(path).entries == entries[:-1]
    path.write_text(whole)
    assert read(path).entries == entries


def test_loading_imports_nothing_heavy():
    code = "import sys, lttune; lttune.load(sys.argv[1]); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code, FORMAT_1], text=True).split()
    assert not {"cupy", "numpy", "pandas", "click", "rich"} & set(modules)
