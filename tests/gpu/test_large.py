"""Operands of more than 2^32 elements. Run this file alone: a test takes up to 40 GB."""

import logging

import pytest

import lttune
from lttune.cache.entry import Settings
from lttune.core.call import Call
from lttune.core.dtypes import FP8
from lttune.core.problem import Problem
from lttune.cuda.lt.matmul import Matmul
from lttune.kernels import fused
from lttune.ops.dense import unfused
from lttune.tuning.backends.live import LiveBackend
from tests.gpu.cases import forcing
from tests.gpu.programs import run_python

ROWS, WIDE = 33600, 128256
# A large output, in two heights, then large activations and large weights.
SHAPES = [(32768, 4096, WIDE), (ROWS, 64, WIDE), (ROWS, WIDE, 64), (8, WIDE, ROWS)]


@pytest.fixture(autouse=True)
def room(torch):
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < 40e9:
        pytest.skip("needs 40 GB of free GPU memory")


@pytest.fixture
def random(torch):
    def values(*shape, size=128, dtype=torch.int8):
        return torch.empty(shape, dtype=dtype, device="cuda").random_(-size, size)

    return values


def edges(rows, row_elements, also=()):
    """The first and last rows, and those around 2^31 and 2^32 bytes or elements of any dtype."""
    crossings = [2**power // row_elements for power in range(29, 33)]
    near = {row + step for row in (0, rows, *crossings, *also) for step in (-1, 0, 1)}
    return sorted(row for row in near if 0 <= row < rows)


def products(x, w):
    import torch

    return torch.cat([x.double() @ part.double().T for part in w.split(2048)], dim=1)


@pytest.mark.parametrize("route", ["cublaslt", *fused.FAMILIES])
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_int8(gpu, torch, random, caplog, shape, route):
    (m, k, n), call = shape, Call.dense(Problem(*shape))
    if route == "cublaslt":
        plans = Matmul(gpu, Call.dense(Problem(m, k, n))).heuristic(2**25, 1)
    elif not (plans := [plan for plan in fused.hints(gpu, call) if plan.kernel == route]):
        pytest.skip(f"{route} does not run here")
    cache, slice_rows = forcing(plans[0], m, k, n), unfused.slice_calls(call)[0].m
    rows = edges(m, max(k, n), range(0, m, slice_rows))
    x, w = random(m, k), random(n, k)
    w_scale, x_scale = torch.rand(n).cuda(), torch.rand(m).cuda()
    sums = products(x[rows], w)

    caplog.set_level(logging.INFO, "lttune")
    assert torch.equal(
        lttune.gemm(x, w, out=random(m, n, dtype=torch.int32), cache=cache)[rows].double(), sums
    )
    y = random(m, n, dtype=torch.bfloat16)
    torch.cuda.reset_peak_memory_stats()
    lttune.gemm_dequant(x, w, w_scale, x_scale=x_scale, out=y, cache=cache)
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < 300 * 2**20
    assert torch.equal(y[rows], (sums.float() * w_scale * x_scale[rows, None]).bfloat16())
    assert not caplog.records


@pytest.mark.parametrize("shape", SHAPES[1:], ids=str)
@pytest.mark.parametrize(("dtype", "odd"), [("bfloat16", 0), (FP8, 0), (FP8, 1)])
def test_floats(torch, random, shape, dtype, odd):
    """An odd K leaves fp8 to the plain kernel."""
    m, k, n = shape
    x, w = (
        random(r, k - odd, size=2, dtype=torch.bfloat16).to(getattr(torch, dtype)) for r in (m, n)
    )
    y, rows = lttune.gemm(x, w, out=random(m, n, dtype=torch.float32)), edges(m, max(k, n))
    assert torch.equal(y[rows].double(), products(torch.stack([x[row] for row in rows]), w))


@pytest.mark.parametrize(
    "problem", [Problem(*SHAPES[1]), Problem(*SHAPES[2], "gemm", FP8, "float16")]
)
def test_the_tuners_check_reaches_the_last_row(cupy, problem):
    backend = LiveBackend(Settings())
    with backend.open(problem) as track:
        launch = track.rig.launcher(track.space.hints[0])

        def spoil(turn):
            launch(turn)
            end = problem.m * problem.n * (4 if problem.dtype == "int8" else 2)
            backend.bench.poison(backend.bench.buffer("the output", 0) + end - 2, 2)

        assert track.rig.writes_right_output(launch)
        assert not track.rig.writes_right_output(spoil)


def test_rows_that_are_not_aligned(torch, random):
    x, w, rows = random(ROWS, WIDE - 1), random(64, WIDE - 1), edges(ROWS, WIDE)
    assert torch.equal(lttune.gemm(x, w)[rows].double(), products(x[rows], w))


def test_quantize(torch, random):
    x, rows = random(ROWS, WIDE, dtype=torch.bfloat16), edges(ROWS, WIDE)
    for whole, alone in zip(lttune.quantize(x), lttune.quantize(x[rows]), strict=True):
        assert torch.equal(whole[rows], alone)


def test_a_rulebook_between_large_tensors(torch, random):
    count = 2**32 // 512 + 100
    x, w = (
        random(count, 512, size=2, dtype=torch.half),
        random(2, 512, 512, size=2, dtype=torch.half),
    )
    rows = edges(count, 512)
    book = lttune.Rulebook(
        rows + rows[::-1], rows * 2, [len(rows)] * 2, in_rows=count, out_rows=count
    )
    y = lttune.gather_gemm_scatter(x, w, book, out=x.clone())
    expected = products(x[rows], w[0].T) + products(x[rows[::-1]], w[1].T)
    assert torch.equal(y[rows].double(), expected)
    y[rows] = 0
    assert not y.any()


@pytest.mark.parametrize(
    ("tokens", "groups", "k", "n"),
    [(ROWS, 2, 64, WIDE), (ROWS, 2, WIDE, 64), (300, 260, 4096, 4096)],
)
def test_experts(torch, random, tokens, groups, k, n):
    x, w, w_scale = random(tokens, k), random(groups, n, k), torch.rand(groups, n).cuda()
    experts = torch.arange(tokens).cuda()[:, None] % groups
    y = lttune.gather_gemm_scatter(x, w, experts, w_scale=w_scale)
    for row in edges(tokens, max(k, n), edges(groups, k * n)):
        sums = products(x[row, None], w[row % groups])[0]
        assert torch.equal(y[row], (sums.float() * w_scale[row % groups]).bfloat16())


def test_the_softmax_example():
    assert "All 2,301,675,552 values are right" in run_python("-m", "examples.softmax").stdout
