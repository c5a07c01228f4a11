"""What the GPU's backend does before its first launch."""

import pytest

import lttune
from lttune.cache.entry import Settings
from lttune.cuda import compiling
from lttune.cuda.checking import workbench
from lttune.ops import operation_of
from lttune.tuning.backends import live
from lttune.tuning.backends.replay import ReplayBackend
from lttune.tuning.options import Options
from lttune.tuning.workers import schedule
from lttune.workloads.request import Request
from tests.dry_gpu import A100, H100, DryGpu
from tests.tuning.recordings import write_ladder


@pytest.mark.parametrize("gpu", [A100, H100], ids=lambda gpu: gpu.name)
@pytest.mark.parametrize("largest_m", [8, 32768])
def test_a_sweep_starts_to_compile_all_that_it_will_need(monkeypatch, gpu, largest_m):
    DryGpu(monkeypatch, gpu)
    compiled = set()
    monkeypatch.setattr(compiling, "start", lambda _, builds, is_urgent: compiled.update(builds))
    monkeypatch.setattr(live, "Workbench", lambda _: None)  # It needs a GPU.
    shapes = [s for s in Request(model="llama-3.1-8b").shapes() if s.m <= largest_m]
    problems = schedule.ascending(Options(Settings()).problems(shapes))

    live.LiveBackend(Settings()).prepare(schedule.previews(problems))

    needed = {build for p in problems for build in operation_of(p).search_builds(gpu, p)}
    assert needed
    assert compiled == {*needed, workbench.BUILD}


def test_a_sweep_prepares_once_and_only_for_what_is_left_to_tune(monkeypatch):
    prepared = []
    monkeypatch.setattr(ReplayBackend, "prepare", lambda _, ps: prepared.append([p.m for p in ps]))
    ms = 1, 2, 3, 16, 24, 64
    recording = write_ladder("ladder.csv", ms)
    lttune.tune([(1, 512, 256)], path="cache.csv", replay=recording)
    lttune.tune([(m, 512, 256) for m in ms], path="cache.csv", replay=recording)
    assert list(filter(None, prepared)) == [[1], [2, 16, 64]]
