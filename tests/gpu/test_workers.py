"""Worker processes and `verify` on a real GPU."""

import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
from click.testing import CliRunner

import lttune
from lttune.cache.entry import Settings
from lttune.cli import main
from lttune.core.plan import LtPlan
from lttune.core.problem import Problem
from lttune.cuda import driver, nvrtc
from lttune.errors import CacheWarning
from lttune.tuning.backends.live import LiveBackend
from lttune.tuning.options import Options
from lttune.tuning.workers import process
from tests.cache.samples import write_cache
from tests.gpu.misbehaving import BUILD, Misbehaving

SHAPE = 64, 1024, 2048
GRID = "--m=64", "--k=1024", "--n=2048", "--op=gemm"


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(*arguments, status=0):
    result = CliRunner().invoke(main, arguments, catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def test_every_gpu_tunes_and_the_cache_verifies():
    said = run("tune", "--devices=all", "--m=1,64,200", "--k=1024", "--n=2048", "-o", "c.csv")
    names = {driver.get_gpu(index).name for index in range(driver.gpu_count())}
    assert {entry.origin.gpu for entry in lttune.load("c.csv")} == names
    assert "left out" not in said.stderr
    assert "All 9 rows" in run("verify", "c.csv").stderr


def test_verify_finds_a_row_that_the_library_refuses():
    best = lttune.tune([SHAPE], op="gemm").lookup(*SHAPE)
    write_cache(Path("c.csv"), [best._replace(plan=LtPlan(9999))])
    assert run("verify", "c.csv", status=1).stdout.startswith("invalid")


@pytest.mark.parametrize(
    ("kernel", "argument", "reason"),
    [("fault", 8, "illegal"), ("linger", 6 * 10**9, "ran past the time limit")],
)
def test_a_fatal_kernel_costs_only_its_plan(gpu, tmp_path, monkeypatch, kernel, argument, reason):
    with LiveBackend(Settings()).open(Problem(*SHAPE)) as track:
        victim = track.space.hints[1]
    cubin = tmp_path / "misbehaving.cubin"
    cubin.write_bytes(nvrtc.compile_build(BUILD, gpu.arch)[0])
    maker = partial(Misbehaving, victim, kernel, argument, cubin)
    monkeypatch.setattr(Options, "backend_maker", lambda _: maker)
    monkeypatch.setattr(process, "HANG_LIMIT_S", 4)
    said = run("tune", *GRID, "-o", "c.csv").stderr
    (warning,) = [line for line in said.splitlines() if "left out" in line]
    assert str(victim) in warning
    assert reason in warning
    assert lttune.load("c.csv").lookup(*SHAPE).plan != victim


def test_a_shape_too_large_for_the_gpu_is_skipped_with_its_bytes():
    with pytest.warns(CacheWarning, match=r"M=1048576 .* needs 4,398,\d+,\d+,\d+ bytes"):
        cache = lttune.tune([SHAPE, (2**20, 64, 2**20)], op="gemm")
    assert {entry.m for entry in cache} == {64}


def test_another_process_on_the_gpu_is_noticed():
    script = """
import cupy
data = cupy.zeros(2**28, "float32")
print(flush=True)
while True:
    data += 1
"""
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as other:
        try:
            other.stdout.readline()
            said = run("tune", "--m=1024", "--k=4096", "--n=4096", "--op=gemm").stderr
        finally:
            other.kill()
    assert "erratic" in said
