"""Every compiled variant of every kernel, on seeded random shapes, strides and epilogues."""

import logging
import random
from dataclasses import replace

import pytest

import lttune
from lttune.cache.entry import Entry, Origin, Role
from lttune.cache.lookup import Cache
from lttune.core.call import GATES, Call, TermLayout
from lttune.core.dtypes import DEQUANT_DTYPES, FP8, dtype_name
from lttune.core.problem import Problem
from lttune.kernels import fused
from tests.dry_gpu import H100
from tests.gpu.cases import Case, forcing

ZERO_POINTS = TermLayout("x_zero_point"), TermLayout("w_sums")
TILES = [
    kernel.axes[0].applied(kernel.family.origins[0], tile)
    for kernel in fused.FAMILIES.values()
    for tile in kernel.axes[0].values
]


def dtypes_for(plan):
    """The default dtype, and one of the others in turn, which also gets zero points."""
    others = [*DEQUANT_DTYPES[1:], *["int32"] * (plan.kernel != "decode")]
    return DEQUANT_DTYPES[0], others[TILES.index(plan) % len(others)]


def draw(rng, gpu, tile, dtype, many_tiles, gate=""):
    """A random case, and random run-time parameters that fit it."""
    plan, settings = tile, tile.settings
    while True:
        for axis in fused.FAMILIES[plan.kernel].axes[1:]:
            plan = axis.applied(plan, rng.choice(axis.values))
        most_m = settings["tile_m"] * (1 if plan.kernel == "decode" else rng.choice([1, 3]))
        m, n = rng.randint(1, most_m), rng.randint(1, 3 * settings["tile_n"])
        n += -n % 8 * (rng.random() < 0.7)
        n += -n % rng.choice([2, 16, 16]) * bool(gate)
        k = rng.choice([16, 128, 1001, 16 * rng.randint(1, 400)])
        if many_tiles:  # Each persistent block gets several, and some one more than others.
            m = rng.randint(most_m // 2 + 1, most_m)
            n, k = (
                settings["tile_n"] * 700 // -(-m // settings["tile_m"]) // 16 * 16
                + (16 if gate else 8),
                rng.choice([48, 400]),
            )
        pad, offset = -k % 16 + rng.choice([0, 16]), rng.choice([0, 16])
        if rng.random() < 0.2:
            pad, offset = rng.randrange(4), rng.randrange(4)
        case = Case(m, k, n, dtype, pad, offset, -n % 8, 0, rng.random() < 0.5, rng.getrandbits(32))
        if rng.random() < 0.2 and not many_tiles:
            case = replace(case, output_pad=rng.randrange(4), output_offset=rng.randrange(4))
        case = replace(case, zero_points=dtype == dtypes_for(tile)[1] != "int32", gate=gate)
        terms = ZERO_POINTS if case.zero_points else ()
        call = Call(m, k, n, k + pad, k + pad, n, "int8", dtype, terms, gate=gate)
        splits_much = many_tiles and plan.settings.get("split_k", 1) > 1
        if fused.fits(gpu, call, plan) and not splits_much:
            return case, plan


def tile_id(plan):
    names = fused.FAMILIES[plan.kernel].axes[0].names
    return "-".join([plan.kernel, *(str(plan.settings[name]) for name in names)])


@pytest.mark.parametrize("tile", TILES, ids=tile_id)
@pytest.mark.parametrize(("many_tiles", "draws"), [(False, 6), (True, 2)], ids=["small", "large"])
def test_bit_exact_with_guards_intact(gpu, tile, many_tiles, draws, caplog):
    if not fused.fits(gpu, Call(8, 64, 64, 64, 64, 64, terms=ZERO_POINTS), tile):
        pytest.skip(f"does not run on sm_{gpu.arch}")
    caplog.set_level(logging.INFO, "lttune")
    rng = random.Random(tile.params_text)
    for number in range(draws):
        dtype = dtypes_for(tile)[number % 2]
        case, plan = draw(rng, gpu, tile, dtype, many_tiles)
        case.check(forcing(plan, case.m, case.k, case.n))
    assert not caplog.records, "a miss would mean that another plan was tested"


@pytest.mark.parametrize(
    "tile", [t for t in TILES if t.kernel == "hopper" and t.settings["tile_m"] <= 64], ids=tile_id
)
def test_a_small_window_of_constant_weights_goes_round_the_ring(gpu, tile, caplog):
    if gpu.arch != 90:
        pytest.skip(f"does not run on sm_{gpu.arch}")
    caplog.set_level(logging.INFO, "lttune")
    rng, swapped = random.Random(tile.params_text), tile.settings["swapped"]
    for many_tiles, gate in (False, ""), (False, "" if swapped else "silu"), (True, ""):
        case, plan = draw(rng, gpu, tile, "bfloat16", many_tiles, gate)
        k = 512 if many_tiles else 16 * rng.randint(500, 1100)
        case = replace(case, m=min(case.m, 64), k=k, constant_weights=True)
        case.check(forcing(plan.changed({"pipeline_kib": 221}), case.m, case.k, case.n))
    assert not caplog.records, "a miss would mean that another plan was tested"


def tiles_that_take(call):
    return [tile for tile in TILES if fused.fits(H100, call, tile)]


GATED_CALL = Call(8, 64, 64, 64, 64, 32, out_dtype="bfloat16", terms=ZERO_POINTS, gate="silu")
FP8_CALL = Call.dense(Problem(8, 64, 64, "gemm", FP8, "bfloat16"))


@pytest.mark.parametrize("tile", tiles_that_take(GATED_CALL), ids=tile_id)
def test_small_and_large_gates_have_the_same_bits_in_every_plan(gpu, tile, caplog):
    if not fused.fits(gpu, GATED_CALL, tile):
        pytest.skip(f"does not run on sm_{gpu.arch}")
    caplog.set_level(logging.INFO, "lttune")
    rng, turn = random.Random(tile.params_text), TILES.index(tile)
    dtype, gate = ("bfloat16", *DEQUANT_DTYPES)[turn % 4], GATES[turn % 3]
    for many_tiles in (False, False, False, gate != "gelu"):  # NumPy has no quick erf.
        case, plan = draw(rng, gpu, tile, dtype, many_tiles, gate)
        case.check(forcing(plan, case.m, case.k, case.n))
    assert not caplog.records, "a miss would mean that another plan was tested"


def run_fp8(plan, x, w, out, constant_weights=False, **terms):
    (m, k), n, dtype = x.shape, len(w), dtype_name(out.dtype)
    problems = (Problem(m, k, n, "gemm", FP8, dtype, v) for v in ("", "row_scales_bias", "bias"))
    cache = Cache([Entry(problem, plan, 1.0, 0, Role.BEST, Origin()) for problem in problems])
    return lttune.gemm(x, w, out=out, constant_weights=constant_weights, cache=cache, **terms)


@pytest.mark.parametrize("tile", tiles_that_take(FP8_CALL), ids=tile_id)
def test_small_fp8_numbers_add_up_exactly_with_guards_intact(gpu, torch, tile, caplog):
    """They are whole, and the scales are powers of two, so no plan has anything to round."""
    if not fused.fits(gpu, FP8_CALL, tile) or tile.kernel == "plain":
        pytest.skip(f"does not run on sm_{gpu.arch}, or is tested with the floats")
    caplog.set_level(logging.INFO, "lttune")
    rng, dtype = random.Random(tile.params_text), DEQUANT_DTYPES[TILES.index(tile) % 3]
    torch.manual_seed(0)
    for many_tiles in (False, False, False, True):
        while True:
            case, plan = draw(rng, gpu, tile, dtype, many_tiles)
            m, k, n = case.m, case.k + -case.k % 16, case.n
            if fused.fits(gpu, Call.dense(Problem(m, k, n, "gemm", FP8, dtype)), plan):
                break
        x, w = (torch.randint(-4, 5, (rows, k)).float() for rows in (m, n))
        x_scale, w_scale = (2.0 ** torch.randint(-4, 0, (rows,)) for rows in (m, n))
        bias = torch.randint(-9, 9, (n,)).to(getattr(torch, dtype))
        guarded = torch.full((m + 2, n + case.output_pad), 7, dtype=bias.dtype)
        found, inside = guarded.cuda(), (slice(1, -1), slice(n))
        guarded[inside] = x @ w.T * w_scale * x_scale[:, None] + bias
        terms = {"x_scale": x_scale.cuda(), "w_scale": w_scale.cuda(), "bias": bias.cuda()}
        x, w = (each.to(torch.float8_e4m3fn).cuda() for each in (x, w))
        run_fp8(plan, x, w, found[inside], case.constant_weights, **terms)
        assert torch.equal(found.cpu(), guarded), (case, plan)
    assert not caplog.records, "a miss would mean that another plan was tested"


@pytest.mark.parametrize("m", [8, 256])
def test_fp8_is_as_accurate_as_cublaslt(gpu, torch, m):
    """Positive terms make a sum long enough to show whether it is cut off."""
    k, n = 16384, 256
    if not (plans := fused.hints(gpu, Call.dense(Problem(m, k, n, "gemm", FP8, "float32")))):
        pytest.skip(f"no kernel of ours takes this on sm_{gpu.arch}")
    x, w = (torch.rand(rows, k).to(torch.float8_e4m3fn).cuda() for rows in (m, n))
    exact, out = x.double() @ w.double().T, torch.empty(m, n).cuda()
    theirs = (lttune.gemm(x, w, out=out) - exact).norm()
    for plan in plans[:2]:
        assert (run_fp8(plan, x, w, out) - exact).norm() <= 1.1 * theirs, plan
