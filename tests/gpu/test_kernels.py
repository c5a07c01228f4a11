"""Every compiled variant of every kernel, on seeded random shapes, strides and epilogues."""

import logging
import random
from dataclasses import replace

import pytest

from lttune.core.call import Call, TermLayout
from lttune.core.dtypes import DEQUANT_DTYPES
from lttune.kernels import fused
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


def draw(rng, gpu, tile, dtype, many_tiles):
    """A random case, and random run-time parameters that fit it."""
    plan, settings = tile, tile.settings
    while True:
        for axis in fused.FAMILIES[plan.kernel].axes[1:]:
            plan = axis.applied(plan, rng.choice(axis.values))
        most_m = settings["tile_m"] * (1 if plan.kernel == "decode" else rng.choice([1, 3]))
        m, n = rng.randint(1, most_m), rng.randint(1, 3 * settings["tile_n"])
        n += -n % 8 * (rng.random() < 0.7)
        k = rng.choice([16, 128, 1001, 16 * rng.randint(1, 400)])
        if many_tiles:  # Each persistent block gets several, and some one more than others.
            m = rng.randint(most_m // 2 + 1, most_m)
            n, k = (
                settings["tile_n"] * 700 // -(-m // settings["tile_m"]) + 8,
                rng.choice([48, 400]),
            )
        pad, offset = -k % 16 + rng.choice([0, 16]), rng.choice([0, 16])
        if rng.random() < 0.2:
            pad, offset = rng.randrange(4), rng.randrange(4)
        case = Case(m, k, n, dtype, pad, offset, -n % 8, 0, rng.random() < 0.5, rng.getrandbits(32))
        if rng.random() < 0.2 and not many_tiles:
            case = replace(case, output_pad=rng.randrange(4), output_offset=rng.randrange(4))
        case = replace(case, zero_points=dtype == dtypes_for(tile)[1] != "int32")
        terms = ZERO_POINTS if case.zero_points else ()
        call = Call(m, k, n, k + pad, k + pad, n, "int8", dtype, terms)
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
