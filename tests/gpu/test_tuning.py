import logging

import pytest
from click.testing import CliRunner

import lttune
from lttune.cache.entry import Settings
from lttune.cli import main
from lttune.core.call import Call
from lttune.core.plan import LtPlan
from lttune.core.problem import Problem
from lttune.cuda.lt import algorithms
from lttune.cuda.lt.matmul import Matmul
from lttune.cuda.machine import machine_of
from lttune.ops.dense import lt_plans
from lttune.tuning.backends.backend import Failure, Launches
from lttune.tuning.backends.live import LiveBackend
from tests.gpu.cases import Case
from tests.paddle.reader import PaddleReader


def matmul(gpu, m, k, n):
    return Matmul(gpu, Call.dense(Problem(m, k, n)))


def test_tune_then_run_what_it_found(gpu, tmp_path, monkeypatch, caplog):
    path, trials = tmp_path / "cache.csv", tmp_path / "trials.csv.gz"
    shapes = [(1, 1024, 2048), (200, 1024, 2048), (7, 1001, 260), (16, 256, 51865)]
    cache = lttune.tune(shapes, path=path, trials=trials)
    assert {entry.origin.gpu for entry in cache} == {gpu.name}
    assert all(entry.speedup >= 1 for entry in cache if entry.role == "best")

    monkeypatch.setenv("LTTUNE_CACHE", str(path))
    caplog.set_level(logging.DEBUG, "lttune")
    for shape in shapes:
        for op, dtype in (("gemm", "int32"), ("gemm_dequant", "bfloat16")):
            Case(*shape, dtype).check()
            assert f"runs {cache.lookup(*shape, op=op).plan}, tuned at" in caplog.messages[-1]

    assert list(lttune.tune(shapes, path=path)) == list(cache)
    assert len(lttune.tune(shapes, replay=trials)) >= 2 * len(shapes)


def test_a_plan_rebuilt_from_its_attributes_takes_what_the_heuristics_own_does(gpu):
    problem = matmul(gpu, 256, 4096, 4096)
    for algo in problem.heuristic_algos(2**25, 8):
        plan = algorithms.to_plan(algo)
        assert algorithms.to_plan(algorithms.to_algo(gpu, plan)) == plan
        assert problem.fit(plan).workspace_bytes <= 2**25


@pytest.mark.parametrize(
    ("op", "dtype"),
    [
        ("gemm", "int32"),
        ("gemm_dequant", "bfloat16"),
        ("gemm_dequant", "float16"),
        ("gemm_dequant", "float32"),
    ],
)
def test_the_check_notices_one_wrong_byte_and_an_unwritten_output(cupy, op, dtype):
    backend = LiveBackend(Settings())
    with backend.open(Problem(70, 520, 132, op, out_dtype=dtype)) as track:
        launch = track.rig.launcher(track.space.hints[0])

        def spoil(turn):
            launch(turn)
            address = backend.bench.buffer("the output", 0) + 70 * 132 * 2 - 1
            cupy.cuda.runtime.memsetAsync(address, 0x7B, 1, backend.bench.stream.ptr)

        assert track.rig.writes_right_output(launch)
        assert not track.rig.writes_right_output(lambda _: None)
        assert not track.rig.writes_right_output(spoil)


def test_a_refused_plan_does_not_spoil_its_batch():
    with LiveBackend(Settings()).open(Problem(64, 512, 512)) as track:
        good = track.space.hints[0]
        *first, refused, last = track.screen([*[good] * 13, LtPlan(9999), good], Launches(2, 1))
    assert isinstance(refused, Failure)
    assert len(first) == 13
    assert min(*first, last) > 0


def test_cluster_shapes_are_searched_only_where_they_are_read(gpu):
    searched = [f for f in lt_plans.families(machine_of(gpu)) if len(f.axes[1].values) > 1]
    assert bool(searched) == (gpu.arch >= 90)
    assert len(searched) < len(lt_plans.families(machine_of(gpu)))


def test_the_workspace_limit_holds():
    cache = lttune.tune([(16, 8192, 512)], op="gemm", workspace_bytes=0, warm=True)
    assert {entry.workspace_bytes for entry in cache} == {0}


@pytest.mark.filterwarnings("ignore:.*Paddle rows are slower")
def test_paddles_file_is_valid_wherever_paddle_may_use_it(gpu, tmp_path, capsys):
    path, layers = tmp_path / "paddle.csv", [(8192, 768), (8192, 1024)]
    lttune.tune_cublaslt_gemm([4], *zip(*layers, strict=True), "int8", True, False, str(path))
    reader = PaddleReader(path)
    assert [[m for m, _ in reader.layers[layer]] for layer in layers] == [[4], [4]]  # One bucket.
    for m in (*range(1, 40), 1000, 77777):
        for k, n in layers:
            for plan in reader.possible_plans(m, k, n):
                assert matmul(gpu, m, k, n).fit(plan).workspace_bytes <= 4 * 2**20

    times = lttune.tune_cublaslt_gemm([8192], [768], 2, 3, "int8", False, True, str(path))
    assert list(times) == [(2, 8192, 768), (3, 8192, 768)]
    assert str(reader.row_for(3, 8192, 768)) in capsys.readouterr().out


def test_doctor_is_content():
    result = CliRunner().invoke(main, ["doctor"])
    assert result.exit_code == 0, result.output
