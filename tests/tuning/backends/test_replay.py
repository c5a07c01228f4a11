"""Reading trials files as other programs and spreadsheets write them."""

from pathlib import Path

import pytest

import lttune
from lttune.errors import FileError
from tests.tuning.recordings import DEFAULT, FAST, SHAPE, trial, write_trials

PATH = Path("trials.csv")


def replay(rows, **dialect):
    return lttune.tune([SHAPE], replay=write_trials(PATH, rows, **dialect)).lookup(*SHAPE)


@pytest.mark.parametrize(
    ("cells", "delimiter"),
    [
        ({}, ","),
        ({"us": "7,5", "waves": "0,25"}, ";"),
        ({"dtype": " INT8 ", "K": "512.0", "note": "mine"}, "\t"),
        ({"waves": ""}, ","),
        ({"waves": "-1"}, ","),
    ],
)
def test_spellings_of_one_recording(cells, delimiter):
    entry = replay([trial(DEFAULT, 10), trial(FAST, 7.5) | cells], delimiter=delimiter)
    assert (entry.plan, entry.time_ms, entry.default_time_ms) == (FAST, 0.0075, 0.01)
    assert entry.origin.machine == "replay of an unnamed GPU"


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ({"dtype": "Total"}, "line 3: dtype is 'total', not int8"),
        ({"K": "1,024"}, "line 3: K is '1,024'"),
        ({"tile": ""}, "line 3: tile is empty"),
        ({"us": "nan"}, "line 3: us is 'nan'"),
        ({"us": 0}, "line 3: us is 0"),
        ({"kernel": "gone"}, "line 3: this lttune has no gemm plan of the kind 'gone'"),
        ({"kernel": "decode"}, "line 3: params of the kernel decode must set .*tile_m"),
        ({"gpu": "L4"}, "one machine's trials, but has: an unnamed GPU; L4"),
    ],
)
def test_a_bad_row_is_named(cells, message):
    with pytest.raises(FileError, match=message):
        replay([trial(DEFAULT, 10), trial(FAST, 7.5) | cells])


def test_a_missing_column_is_named():
    row = trial(DEFAULT, 10)
    del row["clusterShape"]
    with pytest.raises(FileError, match="the header lacks clusterShape"):
        replay([row])


def test_a_recording_needs_a_default_that_fits():
    with pytest.raises(FileError, match=r"no default plan for gemm M=64 .* 33554432 bytes"):
        replay([trial(DEFAULT, 10, workspace=2**26), trial(FAST, 7.5)])


def test_a_header_alone_is_no_recording(tune):
    PATH.write_text(",".join(trial(DEFAULT, 10)) + "\n")
    assert "has a header, but no trials" in tune(replay=PATH, status=1).stderr
