"""A new M never waits for the compiler. NVRTC really runs, but only once a test lets it."""

import threading
from contextlib import nullcontext

import pytest

import lttune
from lttune.cuda import compiling, nvrtc
from lttune.runtime.ready import waiting
from tests.dry_gpu import A100, DryGpu


@pytest.fixture
def dry(monkeypatch, torch):
    gpu = DryGpu(monkeypatch, A100, compiles=True)
    gpu.use_cpu_tensors(monkeypatch, torch)
    return gpu


@pytest.fixture
def gate(monkeypatch):
    """Holds the background's compiler until it is set."""
    event, compile_build = threading.Event(), nvrtc.compile_build

    def held(*job):
        if threading.current_thread().name == "lttune-compile":
            assert event.wait(60)
        return compile_build(*job)

    monkeypatch.setattr(nvrtc, "compile_build", held)
    yield event
    finish(event)


def finish(gate):
    gate.set()
    for job in compiling._background.jobs.values():
        job.join()


@pytest.fixture
def tile(dry, int8):
    """Run a layer on so many tokens, and say which tile did."""

    def run(m):
        lttune.gemm_dequant(int8(m, 64), int8(256, 64), 1.0)
        launch = dry.launches[-1]
        return launch.name, dict(launch.build.macros)["TILE_M"]

    assert run(1) == ("decode", 8), "a layer's first call waits"
    return run


def test_a_loaded_plan_stands_in_until_the_chosen_one_takes_over(gate, tile):
    assert tile(40) == tile(40) == ("ampere", 64)
    finish(gate)
    assert tile(40) == tile(39) == ("ampere", 32)


@pytest.mark.parametrize("how", ["capture", "waiting", "explain"])
def test_what_waits_for_the_chosen_plan(dry, gate, tile, how):
    assert tile(40) == ("ampere", 64)
    threading.Timer(0.1, gate.set).start()
    if how == "explain":
        lttune.explain(40, 64, 256)
    dry.is_capturing = how == "capture"
    with waiting() if how == "waiting" else nullcontext():
        assert tile(40) == ("ampere", 32)


def test_experts_have_a_stand_in_too(dry, torch, int8, gate):
    def tile(tokens):
        experts = torch.zeros(tokens, 1, dtype=torch.int32)
        lttune.gather_gemm_scatter(
            int8(tokens, 64), int8(2, 32, 64), experts, w_scale=torch.ones(2, 32)
        )
        return dict(dry.launches[-1].build.macros)["TILE_M"]

    assert (tile(1), tile(400)) == (8, 64)
    finish(gate)
    assert tile(400) == 128
