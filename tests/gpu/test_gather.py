"""gather_gemm_scatter against NumPy. Floats are small whole numbers, so every sum is exact."""

import logging

import numpy as np
import pytest
from click.testing import CliRunner

import lttune
from lttune.cache.entry import Entry, Origin, Role
from lttune.cache.lookup import Cache
from lttune.cli import main
from lttune.core.problem import Problem
from lttune.kernels import gather_tiles
from lttune.ops import GATHER
from tests.gpu.cases import DTYPES, GUARD_BYTES, Padded, dequantized, random_int8
from tests.voxels import Layer, surface_points

FLOATS = {"float16": np.float16, "float32": np.float32, "float64": np.float64}
FLOATS["bfloat16"] = DTYPES["bfloat16"]
CHANNELS = [(64, 64), (4, 16), (5, 3), (1, 1), (70, 130), (136, 24)]


def forcing(plan, k, n, dtype):
    problems = [Problem(2**power, k, n, GATHER.name, dtype) for power in range(30)]
    return Cache([Entry(problem, plan, 1.0, 0, Role.BEST, Origin()) for problem in problems])


def weights(values, pad):
    groups, rows, columns = values.shape
    matrix = Padded(values.reshape(groups * rows, columns), pad).array
    strides = rows * matrix.strides[0], *matrix.strides
    return type(matrix)(values.shape, values.dtype, matrix.data, strides)


def check_rulebook(dtype, k, n, seed, pad=0, groups=7, out_rows=300, cache=None):
    rng = np.random.default_rng(seed)
    counts = rng.integers(0, out_rows + 1, groups) * (rng.random(groups) < 0.8)
    scatter = np.concatenate([rng.permutation(out_rows)[:count] for count in counts])
    gather = rng.integers(90, size=counts.sum())
    x, w = rng.integers(-3, 4, (90, k)), rng.integers(-3, 4, (groups, k, n))
    expected = np.zeros((out_rows, n))
    for group, pairs in enumerate(np.split(np.arange(len(gather)), counts.cumsum()[:-1])):
        expected[scatter[pairs]] += x[gather[pairs]] @ w[group]
    x, w, expected = (each.astype(FLOATS[dtype]) for each in (x, w, expected))

    book = lttune.Rulebook(gather, scatter, counts, in_rows=90, out_rows=out_rows)
    out = Padded(np.ones_like(expected), pad, pad, GUARD_BYTES)
    inputs = Padded(x, pad, pad).array, weights(w, pad)
    lttune.gather_gemm_scatter(*inputs, book, out=out.array, cache=cache)
    assert out.wrong_bytes(expected) == 0, (dtype, k, n, pad)


def check_experts(cupy, tokens, k, n, seed, pad=0, groups=9, dtype="bfloat16", cache=None, hot=0):
    """`hot` is the share of all choices that the last expert takes from the others."""
    rng, top_k = np.random.default_rng(seed), 3
    experts = rng.integers(-1, groups + 1, (tokens, top_k))
    experts[experts == 2] = rng.choice([4, 2**31 - 1, -(2**31)])
    experts[np.random.default_rng(0).random(experts.shape) < hot] = groups - 1
    experts = experts.astype("int32") if seed % 2 else np.where(experts == 1, 2**32, experts)
    rows = np.arange(experts.size) // (top_k if seed % 3 else 1)
    x = random_int8(rng, tokens if seed % 3 else experts.size, k)
    w = random_int8(rng, groups, n, k)
    sizes = (groups, n if seed % 5 else 1), len(x), (groups, n)
    w_scale, x_scale, bias = (rng.uniform(-2e-2, 2e-2, size).astype("float32") for size in sizes)
    bias = bias.astype(DTYPES[dtype]) if seed % 2 else bias
    expected = np.zeros((experts.size, n), DTYPES[dtype])
    for group in range(groups):
        slots = np.flatnonzero(experts.ravel() == group)
        sums = (x[rows[slots]].astype(float) @ w[group].T).astype("int32")
        expected[slots] = dequantized(
            sums, w_scale[group], x_scale[rows[slots]], bias[group], dtype
        )

    out = Padded(np.ones_like(expected), pad, pad, GUARD_BYTES)
    lttune.gather_gemm_scatter(
        *(Padded(x, pad, pad).array, weights(w, pad), Padded(experts, pad).array),
        w_scale=Padded(w_scale, pad).array,
        x_scale=cupy.array(x_scale),
        bias=Padded(bias, pad).array,
        out=out.array,
        cache=cache,
    )
    assert out.wrong_bytes(expected) == 0, (tokens, k, n, seed, pad)


@pytest.mark.parametrize(("k", "n"), CHANNELS)
@pytest.mark.parametrize("dtype", FLOATS)
def test_a_rulebook_on_any_channels_and_alignment(dtype, k, n):
    for seed, pad in enumerate((0, 1)):
        check_rulebook(dtype, k, n, seed, pad)


@pytest.mark.parametrize(("groups", "out_rows"), [(1, 1), (125, 70), (3, 0), (2, 64)])
def test_few_rows_and_many_groups(groups, out_rows):
    check_rulebook("float32", 64, 64, 0, groups=groups, out_rows=out_rows)
    check_rulebook("float32", 0, 8, 0, groups=groups, out_rows=out_rows)


@pytest.mark.parametrize(
    ("dtype", "tile"),
    [
        (dtype, tile)
        for dtype in ("int8", "float16", "float32", "float64")
        for tile in gather_tiles.tiles(dtype).values()
    ],
    ids=str,
)
def test_each_tile(cupy, caplog, dtype, tile):
    caplog.set_level(logging.INFO, "lttune")
    if dtype == "int8":
        check_experts(cupy, 700, 528, 264, sum(tile), cache=forcing(tile.plan, 528, 264, dtype))
    else:
        check_rulebook(dtype, 72, 136, sum(tile), cache=forcing(tile.plan, 72, 136, dtype))
    assert not caplog.records


@pytest.mark.parametrize("seed", range(12))
def test_experts_with_bad_indices_and_empty_groups(cupy, seed):
    (k, n), tokens = CHANNELS[seed % 6], (1, 40, 0, 6000, 17)[seed % 5]
    dtype, groups = ("bfloat16", "float16", "float32")[seed // 4], (9, 1, 300, 4096)[seed % 4]
    check_experts(cupy, tokens, k, n, seed, seed // 6, groups, dtype)


@pytest.mark.parametrize("hot", [0.7, 1])
@pytest.mark.parametrize("tokens", [2, 90, 3000])
def test_one_expert_takes_most_or_all(cupy, tokens, hot):
    check_experts(cupy, tokens, 136, 24, seed=1, groups=128, hot=hot)


@pytest.mark.parametrize("submanifold", [False, True])
def test_against_a_dense_conv3d(torch, submanifold):
    layer = Layer((9, 20, 22), stride=(2, 2, 1), padding=(1, 0, 1), submanifold=submanifold)
    points = surface_points(layer.grid, 500)
    gather, scatter, counts, outputs = layer.rules(points)
    x, w = (torch.randn(shape, dtype=torch.float64).cuda() for shape in ((500, 5), (27, 5, 12)))
    on_gpu = (torch.tensor(each).cuda() for each in (gather, scatter, counts))
    book = lttune.Rulebook(*on_gpu, in_rows=500, out_rows=len(outputs))
    y = lttune.gather_gemm_scatter(x, w, book)

    dense = x.new_zeros(*layer.grid, 5)
    dense[tuple(points.T)] = x
    steps = (1, 1) if submanifold else (layer.stride, layer.padding)
    filters = w.reshape(3, 3, 3, 5, 12).permute(4, 3, 0, 1, 2)
    expected = torch.conv3d(dense.permute(3, 0, 1, 2).cpu(), filters.cpu(), None, *steps)
    torch.testing.assert_close(y.cpu(), expected.permute(1, 2, 3, 0)[tuple(outputs.T)])
    assert torch.equal(y, lttune.gather_gemm_scatter(x, w, book))


def test_a_graph_follows_the_routing_of_each_replay(torch):
    x, w = (torch.randint(-3, 4, shape).cuda().half() for shape in ((50, 96), (6, 96, 40)))
    experts, graph = torch.zeros(50, 2, dtype=torch.int64).cuda(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = lttune.gather_gemm_scatter(x, w, experts)
    for most in (6, 2, 6):
        experts.random_(most)
        graph.replay()
        expected = torch.einsum("tk,tjkn->tjn", x.double(), w[experts].double())
        assert torch.equal(y.double(), expected.flatten(0, 1))


@pytest.mark.parametrize(
    "flags", ["--dtype=fp16 --groups=7", "--dtype=fp64 --groups=7", "--experts=9"]
)
def test_tune_then_run(cupy, tmp_path, caplog, flags):
    path = str(tmp_path / "cache.csv")
    tune = ["tune", "--m=5,1500", "--k=64", "--n=24", *flags.split(), "-o", path]
    result = CliRunner().invoke(main, tune, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    assert "wrong" not in result.output
    said = CliRunner().invoke(main, ["verify", path], catch_exceptions=False).stdout
    assert all(line.startswith("slower") for line in said.splitlines())

    caplog.set_level(logging.DEBUG, "lttune")
    (dtype,), cache = {entry.problem.dtype for entry in lttune.load(path)}, lttune.load(path)
    if dtype == "int8":
        check_experts(cupy, 700, 64, 24, 1, cache=cache)
    else:
        check_rulebook(dtype, 64, 24, 1, cache=cache)
    assert "tuned at M=1500" in caplog.messages[-1]


def test_wrong_arguments_are_named(cupy):
    rules = {"gather": [0, 1], "scatter": [1, 1], "counts": [1, 1], "in_rows": 2, "out_rows": 3}
    for message, changes in {
        r"gather\[1\] is 2, but in_rows is 2": {"gather": cupy.array([0, 2])},
        r"scatter\[0\] is -1": {"scatter": [-1, 0]},
        "row 1 more than once in group 0": {"counts": [2, 0]},
        "gather must be an array of numbers": {"gather": ["a", "b"]},
    }.items():
        with pytest.raises(lttune.Error, match=message):
            lttune.Rulebook(**rules | changes)
    x, w = cupy.ones((2, 4), "float32"), cupy.ones((2, 4, 8), "float32")
    for message, changes in {
        "x must have the rulebook's 2 rows": {"x": x[:1]},
        "w must have the rulebook's 2 groups": {"w": w[:1]},
        r"w must be \[groups, K, N\]": {"w": w[:, :3]},
        "are for int8": {"bias": x},
        "rules must be a Rulebook": {"rules": [[0], [1]]},
        "rules must be int32 or int64": {"rules": x},
        "x must have 3 or 6 rows": {"rules": cupy.zeros((3, 2), "int32")},
    }.items():
        with pytest.raises(lttune.Error, match=message):
            lttune.gather_gemm_scatter(
                **{"x": x, "w": w, "rules": lttune.Rulebook(**rules)} | changes
            )
