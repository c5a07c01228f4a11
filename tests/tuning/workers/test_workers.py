"""Real worker processes, on recordings that misbehave as GPUs do."""

from collections import defaultdict
from pathlib import Path

import pytest
from click.testing import CliRunner

import lttune
from lttune.cli import main
from lttune.errors import CacheWarning
from lttune.tuning.options import Options
from lttune.tuning.workers import process, worker
from tests.tuning.kills import saved_ms
from tests.tuning.recordings import (
    DEFAULT,
    FAST,
    FASTEST,
    H100,
    SHAPE,
    read_rows,
    timeless_rows,
    trial,
    write_ladder,
    write_trials,
)
from tests.tuning.workers import troubled

CACHE, LOG = Path("cache.csv"), Path("log")


@pytest.fixture(autouse=True)
def every_gpu_visible(monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


@pytest.fixture
def on(tune, monkeypatch):
    """Tune with workers whose backend is Troubled."""

    def run(recordings, *flags, status=0, **trouble):
        backend = troubled.Troubled(recordings, log=LOG.absolute(), **trouble)
        replay = recordings["0"] if isinstance(recordings, dict) else recordings
        with monkeypatch.context() as patch:
            patch.setattr(Options, "backend_maker", lambda _: backend)
            return tune(*flags, replay=replay, status=status)

    return run


def three_plans(ms=(64,)):
    times = {DEFAULT: 10, FAST: 8, FASTEST: 6}
    rows = [trial(plan, us, (m, *SHAPE[1:])) for m in ms for plan, us in times.items()]
    return write_trials(Path("recording.csv").absolute(), rows)


def ms_by_gpu():
    tuned = defaultdict(list)
    for gpu, _, m in map(str.split, LOG.read_text().splitlines()):
        tuned[gpu].append(int(m))
    return tuned


def test_a_worker_process_does_just_what_the_sweeps_own_does(tune):
    tune("--trials=own-trials.csv", output="own.csv")
    tune("--trials=trials.csv", "--devices=0", replay=H100)
    assert timeless_rows(CACHE) == timeless_rows("own.csv")
    assert Path("trials.csv").read_text() == Path("own-trials.csv").read_text()


@pytest.mark.parametrize(
    ("trouble", "reason"),
    [
        (troubled.segfault, "the worker was killed: Segmentation fault"),
        (troubled.illegal_address, "an illegal memory access was encountered"),
        (troubled.hang, "it ran past the time limit of 2 s"),
    ],
)
def test_a_fatal_plan_is_left_out_and_its_shape_finishes(on, monkeypatch, trouble, reason):
    monkeypatch.setattr(process, "HANG_LIMIT_S", 2)
    flags = "--devices=0", "--trials=trials.csv"
    said = on(three_plans((64, 65)), *flags, troubles={FASTEST: trouble}).stderr
    assert [entry.plan for entry in lttune.load(CACHE)] == [FAST] * 4
    assert said.count("left out") == 1
    assert f"{FASTEST} failed on gemm M=64 K=512 N=256, and is left out: {reason}" in said
    failures = {(r["tile"], r["failure"]) for r in read_rows(Path("trials.csv")) if r["failure"]}
    assert failures == {(str(FASTEST.tile), reason)}
    assert lttune.tune([SHAPE], replay="trials.csv").lookup(*SHAPE).plan == FAST


def test_a_plan_is_not_blamed_for_a_kill_from_outside(on):
    said = on(three_plans(), "--devices=0", troubles={FASTEST: troubled.killed_once}).stderr
    assert Path("was-killed").exists()
    assert lttune.load(CACHE).lookup(*SHAPE).plan == FASTEST
    assert "left out" not in said


@pytest.mark.parametrize(
    ("trouble", "reason"),
    [
        (troubled.out_of_memory, "it needs 9,000 bytes of GPU memory"),
        (troubled.segfault, "it crashed 3 times; at last, the worker was killed"),
    ],
)
def test_a_shape_that_cannot_be_tuned_is_skipped_and_tried_on_a_rerun(on, tune, trouble, reason):
    recording = three_plans((1, 2, 3))
    said = on(recording, "--devices=0", troubles={2: trouble}, status=1).stderr
    assert f"Skipped gemm M=2 K=512 N=256 on replay of an unnamed GPU: {reason}" in said
    assert said.endswith("Error: 1 of 3 problems were skipped\n")
    assert saved_ms(CACHE) == {1, 3}
    assert "Tuning 1 problems" in tune(replay=recording).stderr


def test_the_function_warns_of_a_skipped_shape_and_returns_the_rest():
    rows = [trial(DEFAULT, 10), trial(DEFAULT, "", (1, 512, 256), failure="refused")]
    recording = write_trials(Path("recording.csv"), rows)
    with pytest.warns(CacheWarning, match="skipped gemm M=1 .*: refused"):
        cache = lttune.tune([SHAPE, (1, 512, 256)], replay=recording)
    assert {entry.m for entry in cache} == {64}


def test_workers_honour_the_visible_devices_and_keep_neighbours_together(on, tune, monkeypatch):
    recording = write_ladder("ladder.csv", range(1, 41))
    tune(replay=recording, output="alone.csv")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,GPU-7a,3")
    assert "with 2 workers" in on(recording, "--devices=1,2", seconds_a_problem=0.02).stderr
    tuned = ms_by_gpu()
    assert (tuned["GPU-7a"][:2], tuned["3"][:2]) == ([1, 2], [8, 9])
    assert sorted(tuned["GPU-7a"] + tuned["3"]) == list(range(1, 41))
    assert timeless_rows(CACHE) == timeless_rows("alone.csv")
    assert "with 3 workers" in tune("--devices=ALL", replay=recording).stderr


@pytest.mark.parametrize("ms", [[0], range(1, 11)], ids=["at the start", "with a shape in hand"])
def test_a_lost_gpus_shapes_go_to_another(on, tune, ms):
    recording = write_ladder("ladder.csv", range(1, 11))
    tune(replay=recording, output="alone.csv")
    troubles = {("1", m): troubled.fallen_off_the_bus for m in ms}
    said = on(recording, "--devices=0,1", troubles=troubles).stderr
    assert "going on without GPU 1: the GPU has fallen off the bus" in said
    assert timeless_rows(CACHE) == timeless_rows("alone.csv")


def test_losing_the_last_gpu_is_an_error_that_keeps_the_rows(on):
    troubles = {3: troubled.fallen_off_the_bus}
    said = on(three_plans((1, 2, 3, 4)), "--devices=0", troubles=troubles, status=1).stderr
    assert said.endswith("Error: the GPU has fallen off the bus\n")
    assert saved_ms(CACHE) == {1, 2}


@pytest.fixture
def mixed():
    h100, a100 = (write_ladder(f"{gpu}.csv", range(1, 9), gpu) for gpu in ("H100", "A100"))
    return {"0": h100, "1": a100, "2": h100}


def test_a_mixed_fleet_tunes_each_shape_once_for_each_model(on, tune, mixed):
    on(mixed, "--devices=0,1,2")
    tuned = ms_by_gpu()
    assert sorted(tuned["0"] + tuned["2"]) == tuned["1"] == list(range(1, 9))
    for recording in set(mixed.values()):
        tune(replay=recording, output="alone.csv")
    assert timeless_rows(CACHE) == timeless_rows("alone.csv")


def test_a_model_without_a_worker_left_has_its_shapes_reported(on, mixed):
    troubles = {("1", 8): troubled.fallen_off_the_bus}
    said = on(mixed, "--devices=0,1", troubles=troubles, status=1).stderr
    assert "Skipped gemm M=8 K=512 N=256 on replay of A100: no worker is left" in said
    assert "1 of 16 problems were skipped" in said


def test_paddles_file_is_refused_for_a_mixed_fleet_before_tuning(on, mixed):
    assert "one GPU model" in on(mixed, "--devices=0,1", "--paddle=p.csv", status=2).stderr
    assert not LOG.exists()


def test_a_budget_cuts_a_hanging_shape_short_with_the_valuable_ones_done(on, tune):
    recording = write_ladder("ladder.csv", range(1, 9))
    said = on(recording, "--budget=8s", troubles={3: troubled.hang}).stderr
    assert "The budget ended with 4 problems left" in said
    assert saved_ms(CACHE) == {1, 2, 4, 8}
    assert "budget" not in tune("--budget=5m", replay=recording).stderr
    tune(replay=recording, output="alone.csv")
    assert timeless_rows(CACHE) == timeless_rows("alone.csv")


def test_a_budget_also_bounds_the_start(on):
    said = on(three_plans(), "--budget=1s", troubles={(None, 0): troubled.hang}, status=1).stderr
    assert "the budget ended before the worker had started" in said


def test_merged_shards_are_the_whole_sweep_and_fit_paddle(tune):
    recording = write_ladder("ladder.csv", range(10, 200, 10))
    tune(replay=recording, output="alone.csv")
    parts = [f"part-{number}.csv" for number in (1, 2, 3)]
    for number, part in enumerate(parts, 1):
        tune(f"--shard={number}/3", replay=recording, output=part)
    assert [len(saved_ms(part)) for part in parts] == [6, 7, 6]
    assert CliRunner().invoke(main, ["merge", *parts, "-o", str(CACHE)]).exit_code == 0
    assert timeless_rows(CACHE) == timeless_rows("alone.csv")


def test_a_shard_without_shapes_is_an_empty_cache(tune):
    assert "Tuning 0 problems" in tune("--shard=1/9", replay=three_plans()).stderr
    assert saved_ms(CACHE) == set()


@pytest.mark.parametrize("flags", [[], ["--devices=0"]], ids=["inline", "worker"])
def test_timings_that_stay_erratic_are_reported(tune, monkeypatch, flags):
    monkeypatch.setattr(worker, "PAUSES_S", (0, 0.001, 0.001))
    rows = [trial(DEFAULT, us, stage="race") for us in (10, 10, 31)]
    said = tune(*flags, replay=write_trials(Path("recording.csv"), rows)).stderr
    assert "measured again, and they still are: retune it with --force" in said


def test_a_real_recording_of_an_idle_gpu_is_not_called_erratic(tune):
    assert "erratic" not in tune().stderr
