"""Real processes, signals and write errors. Each sweep must end as an undisturbed one does."""

import random
import resource
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.tuning.kills import ROOT, kill_once, saved_ms, start_tune
from tests.tuning.recordings import timeless_rows, write_ladder

CACHE, MS = Path("cache.csv"), range(1, 201)


@pytest.fixture
def recording(tune):
    path = write_ladder("ladder.csv", MS)
    tune(replay=path, output="undisturbed.csv")
    return path


@pytest.mark.parametrize("flags", [[], ["--devices=0,1"]], ids=["inline", "workers"])
@pytest.mark.filterwarnings("ignore:.*cut short")
def test_killed_and_resumed(tune, recording, flags):
    rng, finished = random.Random(6), set()
    for kill_signal in (signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGKILL):
        reported, said = kill_once(rng, kill_signal, CACHE, "--replay", recording, *flags)
        assert "Traceback" not in said
        assert not reported & finished
        assert saved_ms(CACHE) >= finished | reported
        finished = saved_ms(CACHE)
    assert 0 < len(finished) < len(MS)
    assert f"Tuning {len(MS) - len(finished)} problems" in tune(replay=recording).stderr
    assert timeless_rows(CACHE) == timeless_rows("undisturbed.csv")


def test_a_full_disk_keeps_whole_rows_and_the_rerun_goes_on(tune, recording):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (5000, limits[1]))
    try:
        process = start_tune("--replay", recording, "-o", CACHE)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    *_, last_done, error = process.communicate()[1].splitlines()
    assert (process.returncode, error) == (1, "Error: cannot write cache.csv: File too large")
    assert CACHE.read_text().endswith(",1\n")
    assert saved_ms(CACHE) == set(range(1, int(last_done.partition("/")[0]) + 1))
    tune(replay=recording)
    assert timeless_rows(CACHE) == timeless_rows("undisturbed.csv")


@pytest.mark.slow
def test_three_sweeps_write_one_file_while_it_is_read(recording):
    flags = "--replay", recording, "-o", CACHE, "--trials", "trials.csv.gz"
    sweeps = [start_tune(*flags, f"--shard={number}/3") for number in (1, 2, 3)]
    seen = set()
    while any(sweep.poll() is None for sweep in sweeps):
        if CACHE.exists():
            assert seen <= (seen := saved_ms(CACHE))
        time.sleep(0.02)
    assert [sweep.returncode for sweep in sweeps] == [0] * 3, [s.communicate() for s in sweeps]
    assert timeless_rows(CACHE) == timeless_rows("undisturbed.csv")
    again = start_tune("--replay", "trials.csv.gz", "-o", "again.csv")
    again.communicate()
    assert timeless_rows("again.csv") == timeless_rows(CACHE)


def test_a_hanging_worker_does_not_outlive_a_killed_sweep(recording, monkeypatch):
    script = f"""
from lttune.cli import main
from lttune.tuning.options import Options
from tests.tuning.workers.troubled import Path, Troubled, hang
Options.backend_maker = lambda _: Troubled(Path({str(recording)!r}), {{1: hang}})
main(["tune", "--replay", {str(recording)!r}, "--devices", "0"])
"""
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    with subprocess.Popen([sys.executable, "-c", script], stderr=subprocess.PIPE) as sweep:
        while not list(Path().glob("hanging-*")):
            assert sweep.poll() is None
            time.sleep(0.02)
        sweep.kill()
        # The pipe closes only when the worker has ended too.
        assert b"Traceback" not in sweep.communicate(timeout=60)[1]
