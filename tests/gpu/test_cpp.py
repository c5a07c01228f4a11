"""The C++ example, on a cache that was tuned on this GPU."""

from dataclasses import replace
from pathlib import Path

import pytest

import lttune
from lttune.core.plan import KernelPlan, LtPlan
from lttune.cuda.lt.algorithms import Types, to_algo
from tests.cache.samples import write_cache
from tests.cpp.programs import EXAMPLE, build, cuda_flags, run

M, K, N = 16, 1024, 2048


@pytest.fixture(scope="module")
def example(tmp_path_factory):
    return build(EXAMPLE, tmp_path_factory.mktemp("example"), "-O2", *cuda_flags())


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    path = tmp_path_factory.mktemp("tuned") / "cache.csv"
    lttune.tune([(M, K, N)], path=path, op="gemm")
    return path


def assert_right(result, says):
    assert result.returncode == 0, result.stderr
    assert says in result.stdout
    assert "matches the CPU's" in result.stdout


def test_the_tuned_algorithm_gives_the_right_result(example, tuned):
    assert_right(run(example, tuned, M, K, N, "--expect-tuned"), f"algorithm tuned at M={M}")


@pytest.mark.parametrize(
    ("speedup", "says"),
    [(2, f"algorithm tuned at M={M}"), (1, f"tuned at M={M}, where the default won")],
)
def test_a_smaller_m_gives_the_right_result(example, tuned, tmp_path, speedup, says):
    row = lttune.load(tuned).lookup(M, K, N)
    row = row._replace(default_time_ms=speedup * row.time_ms)
    assert_right(run(example, write_cache(tmp_path / "cache.csv", [row]), M - 3, K, N), says)


@pytest.mark.parametrize(
    ("origin", "plan", "reason"),
    [
        ({"gpu": "Another GPU"}, None, "tuned on Another GPU"),
        ({"cublaslt": "11.0.0"}, None, "with cuBLASLt 11.0.0"),
        ({}, KernelPlan.of("decode"), "runs only from Python"),
        ({}, LtPlan(9999), f"the algorithm tuned at M={M}"),
    ],
)
def test_a_row_that_cannot_serve_leaves_it_to_the_heuristic(
    example, tuned, tmp_path, origin, plan, reason
):
    row = lttune.load(tuned).lookup(M, K, N)
    row = row._replace(origin=replace(row.origin, **origin), plan=plan or row.plan)
    path = write_cache(tmp_path / "cache.csv", [row])
    assert_right(run(example, path, M, K, N), "cuBLASLt's own pick")
    refused = run(example, path, M, K, N, "--expect-tuned")
    assert refused.returncode == 1
    assert reason in refused.stderr


def test_a_float_row_fills_the_algorithm_that_python_launches(gpu, tmp_path):
    path, source = tmp_path / "cache.csv", Path(__file__).parents[1] / "cpp" / "float_algo.cpp"
    program = build(source, tmp_path, *cuda_flags())
    (entry,) = lttune.tune([(M, K, N)], path=path, dtype="fp16", bias=True)
    types = Types("float16", "float16")
    words = run(program, path, M, K, N, *types, "bias").stdout.split()
    assert list(map(int, words)) == list(to_algo(gpu, entry.plan, types).data)
    assert run(program, path, M, K, N, *types, "").returncode == 1
