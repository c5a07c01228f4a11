"""The whole tuner on a recording, from the command line and from Python."""

import shutil
from dataclasses import replace
from pathlib import Path

import pytest

import lttune
from lttune.cache.entry import Role, Source
from lttune.cache.writing import CacheFile
from lttune.core.plan import LtPlan
from lttune.errors import ArgumentError
from lttune.tuning.search.tuner import Tuner
from tests.paddle.reader import PaddleReader
from tests.tuning.recordings import (
    DEFAULT,
    FAST,
    FASTEST,
    H100,
    H100_SHAPES,
    SHAPE,
    read_rows,
    trial,
    write_trials,
)

CACHE = Path("cache.csv")
GPU = "NVIDIA H100 80GB HBM3"


def winners(cache):
    return {(entry.problem, entry.role): entry.plan for entry in cache}


def test_the_recorded_winners_are_found(tune):
    table = tune().stdout
    cache = lttune.load(CACHE)
    fastest_us = {"gemm": [4.31, 4.43, 6.12], "gemm_dequant": [2.43, 3.23, 4.54]}
    for op, expected in fastest_us.items():
        found = [1e3 * cache.lookup(*shape, op=op).time_ms for shape in H100_SHAPES]
        assert found == pytest.approx(expected, rel=0.01)
    largest = cache.lookup(512, 1024, 2048)
    assert largest.plan == LtPlan(21, tile=17, stages=24)
    assert largest.speedup == pytest.approx(1.10, abs=0.01)
    assert "cuBLASLt 21: 64x128, stages 128x6" in table


def test_the_function_agrees_with_the_command(tune):
    tune()
    returned = lttune.tune(H100_SHAPES, path="other.csv", replay=H100)
    assert winners(returned) == winners(lttune.load("other.csv")) == winners(lttune.load(CACHE))


def test_the_function_tunes_only_what_is_asked_and_needs_no_file():
    cache = lttune.tune(H100_SHAPES[1:2], op="gemm_dequant", replay=H100)
    assert [str(entry.problem) for entry in cache] == ["gemm_dequant M=64 K=1024 N=2048"]
    assert not list(Path().iterdir())


def test_replayed_rows_say_so(tune):
    assert "replayed" in tune().stdout
    origins = {(row["source"], row["gpu"]) for row in read_rows(CACHE)}
    assert origins == {("replayed", f"replay of {GPU}")}


def test_replayed_rows_neither_replace_measured_ones_nor_are_skipped_for_them(tune):
    measured = [
        entry._replace(origin=replace(entry.origin, source=Source.MEASURED, gpu=GPU))
        for entry in lttune.tune(H100_SHAPES, replay=H100)
    ]
    file = CacheFile(CACHE)
    file.tidy()
    file.append(measured)
    assert "Tuning 6 problems" in tune().stderr
    cache = lttune.load(CACHE)
    assert {entry for entry in cache if entry.origin.source is Source.MEASURED} == set(measured)
    assert cache.lookup(*H100_SHAPES[0], gpu=GPU).origin.source is Source.MEASURED
    with pytest.raises(ArgumentError, match="several machines"):
        cache.lookup(*H100_SHAPES[0])


def test_a_rerun_skips_everything_and_prints_the_same(tune):
    first, saved = tune(), CACHE.read_bytes()
    second = tune()
    assert "Tuning 0 problems" in second.stderr
    assert (CACHE.read_bytes(), second.stdout) == (saved, first.stdout)


@pytest.mark.parametrize(
    ("flag", "column", "value"),
    [
        ("--force", "search", "adaptive"),
        ("--exhaustive", "search", "exhaustive"),
        ("--warm", "weights", "warm"),
        ("--workspace=1MiB", "workspaceLimit", "1048576"),
    ],
)
def test_force_or_another_setting_retunes(tune, flag, column, value):
    tune()
    before = read_rows(CACHE)
    assert "Tuning 6 problems" in tune(flag).stderr
    after = read_rows(CACHE)
    assert [row[column] for row in after] == [value] * len(before)
    assert min(row["tunedAt"] for row in after) > max(row["tunedAt"] for row in before)


def test_an_interrupted_sweep_keeps_its_rows_and_goes_on(tune, monkeypatch):
    tune_one = Tuner.tune

    def interrupted(self, problem, *more):
        if problem.m == 512:
            shutil.copy(CACHE, "as-if-killed.csv")
            raise KeyboardInterrupt
        return tune_one(self, problem, *more)

    with monkeypatch.context() as patch:
        patch.setattr(Tuner, "tune", interrupted)
        assert "the same command goes on" in tune(status=1).stderr
    kept = list(lttune.load("as-if-killed.csv"))
    assert sorted(entry.m for entry in kept) == [1, 1, 1, 64, 64, 64]
    assert "Tuning 2 problems" in tune().stderr
    finished = set(lttune.load(CACHE))
    assert [entry.m for entry in finished.difference(kept)] == [512] * 3


@pytest.mark.parametrize("name", ["trials.csv", "trials.csv.gz"])
def test_trials_replay_to_the_same_rows(tune, name):
    tune("--trials", name)
    tune(replay=name, output="again.csv")
    first, again = (
        [{**row, "tunedAt": ""} for row in read_rows(path)] for path in (CACHE, Path("again.csv"))
    )
    assert again == first


def test_trials_are_appended_but_never_to_another_kind_of_file(tune):
    tune("--m=1", "--k=1024", "--n=2048", "--trials=trials.csv")
    tune("--trials=trials.csv")
    assert {row["M"] for row in read_rows(Path("trials.csv"))} == {"1", "64", "512"}
    Path("notes.csv").write_text("mine\n")
    assert "not a trials file" in tune("--trials=notes.csv", status=1).stderr
    assert Path("notes.csv").read_text() == "mine\n"


def test_paddle_reads_the_rows_that_were_tuned_for_it(tune):
    assert "do not deploy" in tune("--paddle=paddle.csv").stderr
    rows = sorted((e.m, e.plan) for e in lttune.load(CACHE) if e.role is Role.PADDLE)
    assert [m for m, _ in rows] == [1, 64, 512]
    assert PaddleReader(Path("paddle.csv")).layers == {(1024, 2048): rows}


def test_paddle_gets_the_best_plan_without_a_cluster_and_a_warning_if_it_loses(tune):
    clustered = replace(FASTEST, cluster_shape=3)
    rows = [trial(clustered, 10, heuristicRank=0), trial(FAST, 12), trial(FASTEST, 15)]
    result = tune("--paddle=paddle.csv", replay=write_trials(Path("trials.csv"), rows))
    assert lttune.load(CACHE).lookup(*SHAPE).plan == clustered
    assert PaddleReader(Path("paddle.csv")).row_for(*SHAPE) == FAST
    assert "at worst 1.20 times" in result.stderr


@pytest.mark.parametrize(
    ("limit", "best", "for_paddle"),
    [
        ("0", DEFAULT, DEFAULT),
        ("255B", DEFAULT, DEFAULT),
        ("256B", FAST, FAST),
        ("64MiB", FASTEST, FAST),  # Paddle has 4 MiB, whatever ours is.
    ],
)
def test_the_workspace_limit_picks_the_winner(tune, limit, best, for_paddle):
    rows = [trial(DEFAULT, 10), trial(FAST, 8, workspace=256), trial(FASTEST, 6, workspace=2**26)]
    tune("--workspace", limit, replay=write_trials(Path("trials.csv"), rows))
    found = {entry.role: entry.plan for entry in lttune.load(CACHE)}
    assert found == {Role.BEST: best, Role.PADDLE: for_paddle}


def test_a_shape_that_was_not_recorded_is_a_wrong_call(tune):
    assert "such as M=2 K=1024 N=2048" in tune("--m=1,2", "--k=1024", "--n=2048", status=2).stderr
    assert not CACHE.exists()


def test_float_dtypes_share_the_search_and_the_cache_but_not_paddles_file(tune):
    floats = H100.with_name("h100-float-trials.csv.gz")
    assert "Tuning 1 problems" in tune("--dtype=fp8", replay=floats).stderr
    assert "1 more are already" in tune(replay=floats).stderr
    cache = lttune.load("cache.csv")
    assert sorted(row.role for row in cache) == ["best", "best", "cublaslt"]
    for dtype in ("bf16", "fp8"):
        assert cache.lookup(60, 14336, 4096, dtype=dtype, variant="").speedup > 1.04
        assert cache.lookup(60, 14336, 4096, dtype=dtype, variant="bias") is None
    assert cache.lookup(60, 14336, 4096) is None
    assert "needs int8" in tune("--paddle=paddle.csv", replay=floats, status=2).stderr
