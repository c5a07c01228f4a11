"""gather_gemm_scatter against NumPy. Floats are small whole numbers, so every sum is exact."""

import logging
from functools import partial

import numpy as np
import pytest
from click.testing import CliRunner

import lttune
from lttune.cache.entry import Entry, Origin, Role
from lttune.cache.lookup import Cache
from lttune.cli import main
from lttune.core.call import GATES
from lttune.core.plan import KernelPlan
from lttune.core.problem import Problem
from lttune.kernels import grouped
from lttune.kernels.grouped import rulebook
from lttune.kernels.grouped.gather import GENERAL_INT8
from lttune.ops import GATHER
from tests.gpu.cases import DTYPES, GUARD_BYTES, Padded, dequantized, expected_gated, random_int8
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


def random_pairs(rng, counts, out_rows):
    """gather and scatter, for 90 rows of x."""
    scatter = np.concatenate([rng.permutation(out_rows)[:count] for count in counts])
    return rng.integers(90, size=counts.sum()), scatter


def convolved(x, w, gather, scatter, counts, out_rows):
    y = np.zeros((out_rows, w.shape[2]))
    for group, pairs in enumerate(np.split(np.arange(len(gather)), counts.cumsum()[:-1])):
        with np.errstate(invalid="ignore"):
            y[scatter[pairs]] += x[gather[pairs]] @ w[group]
    return y


def check_rulebook(dtype, k, n, seed, pad=0, groups=7, out_rows=300, cache=None):
    rng = np.random.default_rng(seed)
    counts = rng.integers(0, out_rows + 1, groups) * (rng.random(groups) < 0.8)
    gather, scatter = random_pairs(rng, counts, out_rows)
    x, w = rng.integers(-3, 4, (90, k)), rng.integers(-3, 4, (groups, k, n))
    expected = convolved(x, w, gather, scatter, counts, out_rows)
    x, w, expected = (each.astype(FLOATS[dtype]) for each in (x, w, expected))

    book = lttune.Rulebook(gather, scatter, counts, in_rows=90, out_rows=out_rows)
    out = Padded(np.ones_like(expected), pad, pad, GUARD_BYTES)
    inputs = Padded(x, pad, pad).array, weights(w, pad)
    lttune.gather_gemm_scatter(*inputs, book, out=out.array, cache=cache)
    assert out.wrong_bytes(expected) == 0, (dtype, k, n, pad)


def check_values_that_are_not_finite(dtype, k, n, seed, pad=0, cache=None):
    """They reach what they reach in NumPy, and every other output keeps its bits. The inputs are
    not whole numbers here, so that another order of adding would show."""
    rng, counts = np.random.default_rng(seed), np.array([150, 40, 0, 90, 1, 120])
    pairs = *random_pairs(rng, counts, 300), counts
    book = lttune.Rulebook(*pairs, in_rows=90, out_rows=300)
    x, w = (rng.normal(size=size).astype(FLOATS[dtype]) for size in ((90, k), (6, k, n)))

    def result(x, w):
        out = Padded(np.ones((300, n), FLOATS[dtype]), pad, pad, GUARD_BYTES)
        inputs = Padded(x, pad, pad).array, weights(w, pad)
        lttune.gather_gemm_scatter(*inputs, book, out=out.array, cache=cache)
        found = out.values()
        assert out.wrong_bytes(found) == 0  # Nothing is written outside it.
        return found.astype(float)

    clean = result(x, w)
    for in_x, in_w, value in (
        (np.s_[:0], np.s_[1], np.nan),
        (np.s_[:0], np.s_[3, -1, -1], np.inf),
        (np.s_[:0], np.s_[::2, k // 2, n // 2], -np.inf),
        (np.s_[:0], np.s_[4, 0, 0], np.nan),
        (np.s_[0], np.s_[:0], np.nan),
        (np.s_[::7, -1], np.s_[5, 0, 0], np.inf),
    ):
        bad_x, bad_w = x.copy(), w.copy()
        bad_x[in_x] = bad_w[in_w] = value
        exact = convolved(bad_x.astype(float), bad_w.astype(float), *pairs, 300)
        expected = np.where(np.isfinite(exact), clean, exact)
        np.testing.assert_array_equal(result(bad_x, bad_w), expected, f"{in_x}, {in_w}")


def check_experts(
    cupy, tokens, k, n, seed, pad=0, groups=9, dtype="bfloat16", cache=None, hot=0, gate=""
):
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
    before_gate = "float32" if gate else dtype
    expected = np.zeros((experts.size, n), DTYPES[before_gate])
    for group in range(groups):
        slots = np.flatnonzero(experts.ravel() == group)
        sums = (x[rows[slots]].astype(float) @ w[group].T).astype("int32")
        expected[slots] = dequantized(
            sums, w_scale[group], x_scale[rows[slots]], bias[group], before_gate
        )

    rules = Padded(experts, pad).array
    run = partial(
        lttune.gather_gemm_scatter,
        *(Padded(x, pad, pad).array, weights(w, pad)),
        lttune.Routing(rules, groups) if seed % 4 > 1 else rules,
        w_scale=Padded(w_scale, pad).array,
        x_scale=cupy.array(x_scale),
        bias=Padded(bias, pad).array,
        gate=gate,
    )
    if gate:
        general = run(out_dtype=dtype, cache=forcing(GENERAL_INT8, k, n, "int8"))
        expected = expected_gated(expected, gate, dtype, general)
    out = Padded(np.ones_like(expected), pad, pad, GUARD_BYTES)
    run(out=out.array, cache=cache)
    assert out.wrong_bytes(expected) == 0, (tokens, k, n, seed, pad)


@pytest.mark.parametrize(("k", "n"), CHANNELS)
@pytest.mark.parametrize("dtype", FLOATS)
def test_a_rulebook_on_any_channels_and_alignment(dtype, k, n):
    for seed, pad in enumerate((0, 1)):
        check_rulebook(dtype, k, n, seed, pad)


@pytest.mark.parametrize(("k", "n"), CHANNELS)
@pytest.mark.parametrize("dtype", FLOATS)
def test_nan_and_infinity_reach_only_the_rows_of_a_rulebook_that_use_them(dtype, k, n):
    for seed, pad in enumerate((0, 1)):
        check_values_that_are_not_finite(dtype, k, n, seed, pad)


@pytest.mark.parametrize("tokens", [5, 90, 3000])
@pytest.mark.parametrize("dtype", ["int8", "float16", "float32"])
def test_nan_reaches_only_the_choices_that_use_it(cupy, dtype, tokens):
    """The first row and group are the ones that an empty place of a tile might read."""
    rng = np.random.default_rng(tokens)
    experts = cupy.array(rng.integers(-1, 4, (tokens, 2)))
    x, w = (cupy.array(rng.integers(-3, 4, s).astype(dtype)) for s in ((tokens, 48), (4, 48, 48)))
    sizes = {"x_scale": tokens, "w_scale": (4, 48), "bias": (4, 48)} if dtype == "int8" else {}
    given = {"x": x, "w": w} | {name: cupy.ones(size, "float32") for name, size in sizes.items()}
    run = partial(lttune.gather_gemm_scatter, rules=experts, out_dtype="float32" if sizes else None)
    clean, chosen = run(**given).get(), experts.get().ravel()
    first_token = (np.arange(2 * tokens) < 2) & (chosen >= 0)
    for name in sizes or given:
        bad, expected = given[name].copy(), clean.copy()
        bad[0] = expected[first_token if name.startswith("x") else chosen == 0] = np.nan
        np.testing.assert_array_equal(run(**given | {name: bad}).get(), expected, name)


@pytest.mark.parametrize(("groups", "out_rows"), [(1, 1), (125, 70), (3, 0), (2, 64)])
def test_few_rows_and_many_groups(groups, out_rows):
    check_rulebook("float32", 64, 64, 0, groups=groups, out_rows=out_rows)
    check_rulebook("float32", 0, 8, 0, groups=groups, out_rows=out_rows)


@pytest.mark.parametrize(
    ("dtype", "params"),
    [
        (dtype, p)
        for dtype in ("float16", "float32", "float64")
        for p in grouped.FAMILIES["gather"].tiles(dtype)
    ],
    ids=str,
)
def test_each_float_tile(caplog, dtype, params):
    caplog.set_level(logging.INFO, "lttune")
    cache = forcing(KernelPlan.of("gather", **params), 72, 136, dtype)
    check_rulebook(dtype, 72, 136, sum(params.values()), cache=cache)
    check_values_that_are_not_finite(dtype, 72, 136, sum(params.values()), cache=cache)
    assert not caplog.records


INT8_PLANS = [
    KernelPlan.of(name, **params)
    for name, family in grouped.FAMILIES.items()
    for params in family.tiles("int8")
]


@pytest.mark.parametrize("is_gated", [False, True], ids=["plain", "gated"])
@pytest.mark.parametrize("plan", INT8_PLANS, ids=str)
def test_each_int8_tile_on_small_and_large_routings(cupy, gpu, caplog, plan, is_gated):
    if plan.kernel == "hopper_experts" and gpu.arch != 90:
        pytest.skip(f"does not run on sm_{gpu.arch}")
    caplog.set_level(logging.INFO, "lttune")
    turn, most = INT8_PLANS.index(plan), 160 if plan.kernel == "decode_experts" else 3000
    options = {"dtype": ("bfloat16", "float16", "float32")[turn // 3 % 3]}
    options["gate"] = GATES[turn % 3] * is_gated
    sizes = (1, 16, 16, 0), (40, 1296, 208, 0.5), (most, 272, 592, 0.3), (most // 9, 48, 48, 1)
    for seed, (tokens, k, n, hot) in enumerate(sizes, turn):
        cache = forcing(plan, k, n, "int8")
        check_experts(cupy, tokens, k, n, seed, cache=cache, hot=hot, **options)
    assert not caplog.records


def scheduled_pairs(cupy, gpu, gather, scatter, counts, out_rows):
    """Walk a schedule as the kernel does. Returns its pairs, its rows and its count of steps."""
    given = cupy.array(gather), cupy.array(scatter), counts, 2**20, out_rows
    of_tiles, of_steps = (array.get() for array in rulebook.schedule(gpu, *given)[1])
    first_steps, outputs = np.split(of_tiles, [-(-out_rows // rulebook.TILE_ROWS) + 1])
    groups, inputs = np.split(of_steps, first_steps[-1:])
    tile_rows, step_rows = (each.reshape(-1, rulebook.TILE_ROWS) for each in (outputs, inputs))
    pairs = [
        (groups[step], source, row)
        for tile, rows in enumerate(tile_rows)
        for step in range(first_steps[tile], first_steps[tile + 1])
        for source, row in zip(step_rows[step], rows, strict=True)
        if source >= 0
    ]
    return sorted(pairs), outputs, len(groups)


@pytest.mark.parametrize("seed", range(13))
def test_a_schedule_holds_each_pair_and_each_row_once(cupy, gpu, seed):
    rng = np.random.default_rng(seed)
    groups, out_rows = (1, 27, 125)[seed % 3], (0, 1, 64, 300)[seed % 4] + seed // 12 * 70000
    counts = (rng.integers(0, out_rows + 1, groups) * (rng.random(groups) < 0.7)).tolist()
    scatter = np.concatenate([rng.permutation(out_rows)[:count] for count in counts])
    gather = rng.integers(50, size=len(scatter))
    pairs, rows, _ = scheduled_pairs(cupy, gpu, gather, scatter, counts, out_rows)
    assert pairs == sorted(zip(np.repeat(range(groups), counts), gather, scatter, strict=True))
    assert sorted(rows[:out_rows]) == list(range(out_rows))
    assert set(rows[out_rows:]) <= {-1}


def test_sorting_spares_a_third_of_the_steps_on_surfaces(cupy, gpu):
    layer = Layer((41, 200, 200), stride=(2, 2, 2), padding=(1, 1, 1))
    gather, scatter, counts, outputs = layer.rules(surface_points(layer.grid, 20000))
    steps = scheduled_pairs(cupy, gpu, gather, scatter, counts, len(outputs))[2]
    assert steps < 2 / 3 * 27 * len(outputs) / rulebook.TILE_ROWS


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
        r"gather\[1\] is 4294967296": {"gather": [0, 2**32]},
        "gather must hold integers": {"gather": [0.0, 1.0]},
        "scatter must list the 2 rows": {"scatter": [0]},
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
        "the routing's 3 groups": {"rules": lttune.Routing(cupy.zeros((2, 1), "int32"), 3)},
        "x must have 3 or 6 rows": {"rules": cupy.zeros((3, 2), "int32")},
    }.items():
        with pytest.raises(lttune.Error, match=message):
            lttune.gather_gemm_scatter(
                **{"x": x, "w": w, "rules": lttune.Rulebook(**rules)} | changes
            )
