from pathlib import Path

import numpy
import pytest

import lttune
from lttune.errors import ArgumentError, CacheWarning, FileError
from lttune.tuning.backends.replay import ReplayBackend
from tests.paddle.reader import PaddleReader
from tests.tuning.recordings import DEFAULT, FAST, FASTEST, trial, write_trials

PATH = Path("paddle.csv")
MS, LAYERS = (1, 2, 3, 4, 8), [(512, 256), (2048, 1024)]
SEARCH, READ = ("int8", True, False, "paddle.csv"), ("int8", False, True, "paddle.csv")
NAMED = dict(zip(("dtype", "is_test", "is_read_from_file", "path"), SEARCH, strict=True))


@pytest.fixture(autouse=True)
def record(tmp_path, monkeypatch):
    """Put a recording in the GPU's place, in which each plan takes the same time on any shape."""
    monkeypatch.chdir(tmp_path)

    def write(times_us, default=DEFAULT):
        rows = [
            trial(plan, us, (m, *layer), heuristicRank=0 if plan == default else -1)
            for m in MS
            for layer in LAYERS
            for plan, us in times_us.items()
        ]
        write_trials(Path("gpu.csv"), rows)

    for module in ("lttune.tuning.options", "lttune.paddle.compat"):
        monkeypatch.setattr(f"{module}.LiveBackend", lambda s: ReplayBackend(Path("gpu.csv"), s))
    write({DEFAULT: 10, FAST: 8})
    return write


@pytest.mark.parametrize(
    ("args", "kwargs", "ms"),
    [
        (([8], [512, 2048], [256, 1024], *SEARCH), {}, MS),
        ((numpy.array([11]), numpy.array([512, 2048]), (256, 1024), *SEARCH), {}, MS),
        ((), {"M": 2, "K": [512, 2048], "N": [256, 1024], **NAMED}, (1, 2)),
        (([512, 2048], [256, 1024], 3, 8, *SEARCH), {}, (3, 4, 8)),
        (([512, 2048], [256, 1024]), {"M_start": 4, "M_end": 4, **NAMED}, (4,)),
    ],
)
def test_both_forms_tune_paddles_grid_of_m_for_each_pair(args, kwargs, ms):
    times = lttune.tune_cublaslt_gemm(*args, **kwargs)
    assert times == {(m, *layer): 0.008 for m in ms for layer in LAYERS}
    assert PaddleReader(PATH).layers == {layer: [(ms[-1], FAST)] for layer in LAYERS}


def test_a_second_search_replaces_its_own_rows_and_keeps_the_rest(record):
    lttune.tune_cublaslt_gemm(2, [512, 2048], [256, 1024], *SEARCH)
    record({DEFAULT: 10, FAST: 8, FASTEST: 6})
    lttune.tune_cublaslt_gemm(512, 256, 2, 3, *SEARCH)
    assert PaddleReader(PATH).layers == {
        (512, 256): [(3, FASTEST)],
        (2048, 1024): [(2, FAST)],
    }
    record({DEFAULT: 10, FAST: 8})
    lttune.tune_cublaslt_gemm(1, 512, 256, *SEARCH)
    assert PaddleReader(PATH).layers[512, 256] == [(1, FAST), (3, FASTEST)]


def test_reading_times_the_stored_plan_or_else_the_default(record, capsys):
    lttune.tune_cublaslt_gemm(1, 512, 256, *SEARCH)
    saved = PATH.read_bytes()
    record({DEFAULT: 10, FAST: 9, FASTEST: 6})
    times = lttune.tune_cublaslt_gemm(1, [512, 2048], [256, 1024], *READ)
    assert times == pytest.approx({(1, 512, 256): 0.009, (1, 2048, 1024): 0.01})
    assert f"N=1024: 0.01000 ms, no stored algorithm runs here; default {DEFAULT}" in (
        capsys.readouterr().out
    )
    assert PATH.read_bytes() == saved


def test_rows_that_lose_to_the_default_are_reported(record):
    clustered = DEFAULT.changed({"cluster_shape": 3})
    record({clustered: 10, FAST: 12}, default=clustered)
    with pytest.warns(CacheWarning, match="1 of 1 Paddle rows are slower .* 1.20 times"):
        lttune.tune_cublaslt_gemm(2, 512, 256, *SEARCH)


def test_the_gain_is_over_the_first_pick_that_fits_paddles_workspace(record):
    rows = [trial(DEFAULT, 5, (1, 512, 256), workspace=2**23)]
    rows += [trial(FAST, 12, (1, 512, 256), heuristicRank=1), trial(FASTEST, 8, (1, 512, 256))]
    cache = lttune.tune([(1, 512, 256)], op="gemm", replay=write_trials(Path("own.csv"), rows))
    found = {row.role: (row.plan, row.speedup, bool(row.checked_for)) for row in cache}
    assert found == {"best": (DEFAULT, 1, False), "paddle": (FASTEST, 1.5, True)}


@pytest.mark.parametrize("mode", [SEARCH, READ])
def test_another_kind_of_file_is_left_alone(mode):
    PATH.write_text("mine\n")
    with pytest.raises(FileError, match=r"paddle\.csv .*is not a"):
        lttune.tune_cublaslt_gemm(1, 512, 256, *mode)
    assert PATH.read_text() == "mine\n"


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ((4, [512, 2048], [256], *SEARCH), "paired by position, but hold 2 and 1"),
        ((4, [], [], *SEARCH), "hold 0 and 0"),
        (([1, 4], 512, 256, *SEARCH), r"M must be one value.* \[1, 4\]"),
        ((512, 256, [1, 2], 4, *SEARCH), r"M must be one value.* \[1, 2\]"),
        ((512, 256, 8, 4, *SEARCH), "M_start = 8 is above M_end = 4"),
        ((0, 512, 256, *SEARCH), "M must be from 1"),
        ((4, 512, 2.5, *SEARCH), "N must be a whole number, not 2.5"),
        ((4, 2**17, 256, *SEARCH), "K = 131072 could overflow int32"),
        ((4, 512, 256, "float16", *SEARCH[1:]), "dtype must be 'int8', not 'float16'"),
        ((4, 512, 256, "int8", True, True, "paddle.csv"), "exactly one of"),
        ((4, 512, 256, "int8", False, False, "paddle.csv"), "exactly one of"),
        ((4, 512, 256, *SEARCH[:3], None), "path must name a file, not None"),
        ((4, 512, 256), r"'dtype'.* takes \(M, K, N\) or \(K, N, M_start, M_end\)"),
    ],
)
def test_a_wrong_call_names_its_fault(args, message):
    with pytest.raises(ArgumentError, match=message):
        lttune.tune_cublaslt_gemm(*args)
    assert not PATH.exists()


def test_half_a_range_names_the_missing_half():
    with pytest.raises(ArgumentError, match=r"missing .*'M_end'"):
        lttune.tune_cublaslt_gemm(K=512, N=256, M_start=1, **NAMED)
