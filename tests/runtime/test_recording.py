import multiprocessing
import resource
import subprocess
import sys
import threading
from contextlib import contextmanager
from pathlib import Path

import pytest

import lttune
from lttune.cache.writing import locked
from lttune.core.problem import Problem, Shape
from lttune.errors import CacheWarning
from lttune.runtime import recording
from lttune.runtime.recording import Recorder, current_recorder
from lttune.workloads.shape_files import read_shapes


@pytest.fixture
def met(tmp_path, monkeypatch):
    monkeypatch.setenv("LTTUNE_RECORD", str(tmp_path / "met.csv"))
    return tmp_path / "met.csv"


def launch(recorder, *ms):
    for m in ms:
        recorder.counter(Problem(m, 64, 32), cached=False)()


def counts(path):
    rows = (line.split(",") for line in path.read_text().splitlines()[1:])
    return [(int(row[0]), int(row[6])) for row in rows]


@contextmanager
def full_disk(path):
    """There is room for a part of one more row."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (path.stat().st_size + 5, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_shapes_are_on_disk_before_the_counts_are_saved(tmp_path):
    path = tmp_path / "met.csv"
    count = Recorder(path).counter(Problem(5, 64, 32), cached=False)
    count()
    count()
    assert read_shapes(path) == [Shape(5, 64, 32)]


def test_counts_of_several_programs_add_up(tmp_path):
    path = tmp_path / "met.csv"
    recorders = Recorder(path), Recorder(path)
    for recorder in recorders:
        for m in (7, 1, 7, 7):
            recorder.counter(Problem(m, 64, 32, "gemm_dequant"), cached=m == 1)()
    for recorder in recorders * 2:
        recorder.save()
    assert path.read_text().splitlines() == [
        "M,K,N,dtype,op,cached,count,outDtype,variant",
        "1,64,32,int8,gemm_dequant,yes,2,,",
        "7,64,32,int8,gemm_dequant,no,6,,",
    ]


def test_a_file_that_ends_with_the_count_takes_float_shapes_with_their_variant(tmp_path):
    path = tmp_path / "met.csv"
    path.write_text("M,K,N,dtype,op,cached,count\n1,64,32,int8,gemm,yes,2\n")
    Recorder(path).counter(Problem(5, 64, 32, "gemm", "float16", "float32", "bias"), False)()
    assert read_shapes(path) == [Shape(1, 64, 32), Shape(5, 64, 32, "float16", "float32", "bias")]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("M,K,N\n1,2,3\n", "another name"),
        ("M,K,N,dtype,op,cached,count\n1,2,3\n", "line 2: the row is cut short"),
    ],
)
def test_another_file_is_left_as_it_is(tmp_path, text, message):
    path = tmp_path / "mine.csv"
    path.write_text(text)
    with pytest.raises(lttune.Error, match=message):
        Recorder(path)
    assert path.read_text() == text


@pytest.mark.parametrize("name", ["no/met.csv", "", "loop", "mine.csv", "mine.csv/met.csv"])
def test_inference_goes_on_after_one_warning(dry, torch, tmp_path, monkeypatch, name):
    (tmp_path / "loop").symlink_to("loop")
    (tmp_path / "mine.csv").write_text("Mine\n")
    monkeypatch.setenv("LTTUNE_RECORD", str(tmp_path / name))
    w = torch.empty(32, 64, dtype=torch.int8)
    with pytest.warns(CacheWarning, match="LTTUNE_RECORD: .* No shape is recorded") as caught:
        for m in (1, 2, 2):
            assert lttune.gemm_dequant(w[:m], w, 0.5).shape == (m, 32)
    assert len(caught) == 1
    assert (tmp_path / "mine.csv").read_text() == "Mine\n"


def test_a_disk_that_fills_costs_one_warning_and_no_call_once_it_has_room(met):
    launch(recorder := Recorder(met), 1)
    with pytest.warns(CacheWarning, match="File too large") as caught, full_disk(met):
        launch(recorder, 2, 3, 2, 1)
        recorder.save()
    assert len(caught) == 1
    assert counts(met) == [(1, 1)]
    recorder.save()
    assert counts(met) == [(1, 2), (2, 2), (3, 1)]


def test_a_spreadsheets_copy_is_added_to(met):
    met.write_text("M;K;N;dtype;op;cached;count;;\r\n1;64;32;int8;gemm ;no;2;;\r\n")
    launch(recorder := Recorder(met), 1)
    recorder.save()
    assert counts(met) == [(1, 3)]


def test_a_file_that_was_removed_is_begun_again(met):
    launch(recorder := Recorder(met), 1)
    met.unlink()
    launch(recorder, 2)
    assert read_shapes(met) == [Shape(2, 64, 32)]


def test_memory_is_bounded_and_no_call_is_lost(met, monkeypatch):
    monkeypatch.setattr(recording, "MAX_SHAPES", 4)
    recorder, ms = Recorder(met), range(1, 21)
    launch(recorder, *sorted([*ms] * 3), *ms)
    assert len(recorder._unsaved) == 4
    recorder.save()
    assert counts(met) == [(m, 4) for m in ms]


def test_threads_lose_no_call(met):
    recorder = Recorder(met)
    threads = [threading.Thread(target=launch, args=(recorder, *[1, 2, 3] * 50)) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        recorder.save()
        thread.join()
    recorder.save()
    assert counts(met) == [(1, 200), (2, 200), (3, 200)]


FORKING = """
import os
from lttune.core.problem import Problem
from lttune.runtime.recording import current_recorder
count = current_recorder().counter(Problem(1, 64, 32), False)
for _ in range(10):
    count()
child = os.fork()
count(), count()
child and os.waitpid(child, 0)
"""


def test_a_forked_child_counts_only_its_own_calls(met):
    subprocess.run([sys.executable, "-c", FORKING], cwd=Path(__file__).parents[2], check=True)
    assert counts(met) == [(1, 10 + 2 + 2)]


@pytest.mark.filterwarnings("ignore:.*fork.*deadlock")
@pytest.mark.parametrize("is_inherited", [True, False])
def test_a_worker_that_is_forked_while_the_locks_are_held_saves_its_calls(met, is_inherited):
    recorder = current_recorder() if is_inherited else Recorder(met)
    launch(recorder, 1, 1)
    worker = multiprocessing.get_context("fork").Process(
        target=lambda: launch(current_recorder(), 1, 2, 2, 2), daemon=True
    )
    with recorder._lock, locked(met):
        worker.start()
    worker.join(20)
    assert worker.exitcode == 0
    recorder.save()
    assert counts(met) == [(1, 3), (2, 3)]
