"""A cache as people save it reads like a clean one, or is refused with the line and the cause."""

import csv
import gzip
import random
import re
from datetime import UTC, datetime, timedelta, timezone

import pandas as pd
import pytest

from lttune.cache.columns import COLUMNS, PADDLE_COLUMNS
from lttune.cache.writing import CacheFile
from tests.cache.samples import FORMAT_1, OPERATIONS, PADDLE_TEXT, read_rows, write_rows
from tests.cpp.answers import python_entries

TEXT = FORMAT_1.read_text()
HEADER, *ROWS = read_rows()


def changed(row, **cells):
    return [cells.get(column, cell) for column, cell in zip(HEADER, row, strict=True)]


SAVED_TEXTS = {
    "byte-order mark": f"\ufeff{TEXT}",
    "CRLF": TEXT.replace("\n", "\r\n"),
    "CR": TEXT.replace("\n", "\r"),
    "no last line break": TEXT.rstrip(),
    "tabs": TEXT.replace(",", "\t"),
    "decimal commas": TEXT.replace(",", ";").replace(";0.", ";0,"),
    "spaces": TEXT.replace(",", "\u00a0 , "),
    "empty rows": TEXT.replace("\n", "\n\n,,,\n"),
    "empty columns": TEXT.replace("\n", ",,\n"),
    "titles": f'sep=,\nM,K,N\n"Tuned on Monday\n\n{TEXT}',
    "comment": f"{TEXT}# 8,1024,2048\n",
    "two files joined": TEXT + TEXT,
    "other spellings of numbers": TEXT.replace(",1024,2048,", ",1024.0,2.048E+03,"),
    "capitals": TEXT.replace("gemm", "GEMM").replace("best", "Best").replace("algoId", "ALGOID"),
    "pandas": pd.read_csv(FORMAT_1).to_csv(),
}


@pytest.mark.parametrize("form", SAVED_TEXTS)
def test_a_saved_copy_reads_the_same(loader, path, form):
    path.write_bytes(SAVED_TEXTS[form].encode())
    assert loader.entries(path) == python_entries(FORMAT_1)


def test_rows_of_the_other_operations(loader):
    assert loader.entries(OPERATIONS) == python_entries(OPERATIONS)


def test_quotes_another_order_and_unknown_columns(loader, path):
    rows = [["note", *HEADER[::-1]], *(['#1, "schön"\nand more', *row[::-1]] for row in ROWS)]
    write_rows(path, rows, quoting=csv.QUOTE_ALL)
    assert loader.entries(path) == python_entries(FORMAT_1)


@pytest.mark.parametrize("note", ["a\rb", "a\r\nb", "a\r"])
def test_a_rewritten_cache_with_line_breaks_in_its_notes(loader, path, note):
    CacheFile(write_rows(path, [[*HEADER, "note"], *([*row, note] for row in ROWS)])).tidy()
    assert loader.entries(path) == python_entries(path) == python_entries(FORMAT_1)


@pytest.mark.parametrize(
    "cells",
    [
        {"gpu": "'=H100"},
        {"gpu": "'H100"},
        {"splitK_val": "-1.0", "clusterShape": "65535", "innerShape": ""},
        {"workspaceSize": f"{2**53 + 1}.0", "time": "4,3E-03"},
        {"op": "", "dtype": "", "outDtype": "", "role": "", "workspaceSize": "", "tunedAt": ""},
    ],
    ids=str,
)
def test_unusual_cells_read_as_in_python(loader, path, cells):
    write_rows(path, [HEADER, changed(ROWS[0], **cells)])
    assert loader.entries(path) == python_entries(path)


@pytest.mark.parametrize("above", ["", "Tuned on Monday\n", ",".join(PADDLE_COLUMNS) + "\n"])
def test_paddles_file(loader, path, above):
    path.write_text(above + PADDLE_TEXT)
    assert loader.entries(path) == python_entries(path)
    assert len(loader.entries(path)) == 2


def test_the_newer_row_wins_however_its_time_is_written(loader, path):
    rng, rows = random.Random(0), [HEADER]
    for m in range(1, 300):
        month_start = datetime(rng.choice([2027, 2028, 2100]), rng.choice([1, 3]), 1, tzinfo=UTC)
        unit = rng.choice(["microseconds", "seconds", "minutes", "hours"])
        for tile in "12":
            zone = timezone(timedelta(minutes=rng.choice([0, 330, -480])))
            moment = (month_start + timedelta(**{unit: rng.randint(-9, 9)})).astimezone(zone)
            written = moment.isoformat(rng.choice("T "), rng.choice(["auto", "auto", "minutes"]))
            written = written.replace("+00:00", rng.choice(["Z", "", "+00", "+0000"]))
            rows.append(changed(ROWS[0], M=m, tile=tile, tunedAt=written))
    assert loader.entries(write_rows(path, rows)) == python_entries(path)


def test_a_last_row_cut_anywhere_is_left_out_with_a_warning(loader, path):
    whole = TEXT.rstrip()
    last_start = whole.rindex("\n") + 1
    path.write_text(whole[:last_start])
    expected = python_entries(path)
    warning = f"{path}, line 10: left out the last row, which was cut short"
    for length in range(last_start + 1, len(whole)):
        path.write_text(whole[:length])
        assert loader.entries(path, warning) == expected


BAD_CELLS = {
    "M is '0', outside 1 to 2147483647": {"M": "0"},
    "M is '#REF!', not a whole number": {"M": "#REF!"},
    "K is '4.000': write whole numbers without digit separators": {"K": "4.000"},
    "K is '1,024': write whole numbers without digit separators": {"K": "1,024"},
    "N is '20.5', not a whole number": {"N": "20.5"},
    "N is '1e999', outside 1 to 2147483647": {"N": "1e999"},
    "algoId is empty, not a whole number": {"algoId": ""},
    "splitK_val is '-2', outside -1 to 2147483647": {"splitK_val": "-2"},
    "innerShape is '65536', outside 0 to 65535": {"innerShape": "65536"},
    "time is '-1', not a number of zero or more": {"time": "-1"},
    "time is '1e999', not a number of zero or more": {"time": "1e999"},
    "role is 'fastest', not one of best, paddle": {"role": "fastest"},
    "kernel is '#N/A', not a kernel's name": {"kernel": "#N/A"},
    "tunedAt is '01/02/2026', not a time": {"tunedAt": "01/02/2026"},
    "tunedAt is '2026-02-29', not a time": {"tunedAt": "2026-02-29"},
    "format is 2, but this lttune reads 1; upgrade lttune": {"format": "2"},
    "the row is cut short: it lacks format": {"format": ""},
}


@pytest.mark.parametrize("cause", BAD_CELLS)
def test_a_bad_cell_is_named(loader, path, cause):
    write_rows(path, [["A title"], HEADER, [], changed(ROWS[0], **BAD_CELLS[cause]), ROWS[1]])
    assert loader.refusal(path).startswith(f"{path}, line 4: {cause}")


BAD_FILES = {
    "is empty": b"",
    "is not a cache": b"M,K,N\n1,2,3\n",
    "is not UTF-8": TEXT.encode("utf-16-le"),
    "save it as CSV UTF-8": TEXT.replace("gemm,", "gemm\u00a0,").encode("latin-1"),
    "is compressed": gzip.compress(TEXT.encode()),
    "line 1: the header has the column tile twice": TEXT.replace("noise", "TILE").encode(),
    "line 2: .*check the quotes": TEXT.replace("NVIDIA", '"NVIDIA', 1).encode(),
    "line 1: .*check the quotes": PADDLE_TEXT.replace(",21", ',"21', 1).encode(),
    "line 2: the row has 33 cells": TEXT.replace("0.004312", "0,004312").encode(),
    "line 1: .*12 cells a row, not 5": f"1,512,1024,21,0\n{PADDLE_TEXT}".encode(),
    "line 3: .*12 cells a row, not 2": f"{PADDLE_TEXT}8,512".encode(),
}


@pytest.mark.parametrize("cause", BAD_FILES)
def test_a_bad_file_is_named(loader, path, cause):
    path.write_bytes(BAD_FILES[cause])
    assert re.match(f"{re.escape(str(path))}.*{cause}", loader.refusal(path))


def test_it_requires_the_columns_that_python_writes(loader, path):
    for column in COLUMNS[3:]:
        write_rows(path, [changed(COLUMNS, **{column: "other"}), *ROWS])
        assert loader.refusal(path) == f"{path}, line 1: the header lacks {column}"


def test_what_cannot_be_read_is_named(loader, path):
    assert loader.refusal(path) == f"cannot read {path}: No such file or directory"
    assert loader.refusal(path.parent) == f"cannot read {path.parent}: Is a directory"
