import numpy as np
import pytest

import lttune
from lttune.kernels import gather_tiles
from lttune.ops.gather.table import TILE_ROWS, Table, checked_rows, schedule
from tests.voxels import Layer, surface_points


def scheduled_pairs(gather, scatter, counts, out_rows):
    """Walk a schedule as the kernel does. Returns its pairs, its rows and its count of steps."""
    lists, tiles, steps = schedule(np, gather, scatter, counts, out_rows)
    starts = [address // 4 for address in Table(0, tiles, steps).lists]
    first_steps, groups, outputs, inputs = np.split(lists, starts[1:])
    outputs, inputs = outputs.reshape(tiles, TILE_ROWS), inputs.reshape(steps, TILE_ROWS)
    pairs = [
        (groups[step], source, row)
        for tile in range(tiles)
        for step in range(first_steps[tile], first_steps[tile + 1])
        for source, row in zip(inputs[step], outputs[tile], strict=True)
        if source >= 0
    ]
    return sorted(pairs), outputs.ravel(), steps


@pytest.mark.parametrize("seed", range(12))
def test_a_schedule_holds_each_pair_and_each_row_once(seed):
    rng = np.random.default_rng(seed)
    groups, out_rows = (1, 27, 125)[seed % 3], (0, 1, 64, 300)[seed % 4]
    counts = (rng.integers(0, out_rows + 1, groups) * (rng.random(groups) < 0.7)).tolist()
    scatter = np.concatenate([rng.permutation(out_rows)[:count] for count in counts])
    gather = rng.integers(50, size=len(scatter))
    pairs, rows, _ = scheduled_pairs(gather, scatter, counts, out_rows)
    assert pairs == sorted(zip(np.repeat(range(groups), counts), gather, scatter, strict=True))
    assert sorted(rows[:out_rows]) == list(range(out_rows))
    assert set(rows[out_rows:]) <= {-1}


def test_sorting_spares_a_third_of_the_steps_on_surfaces():
    layer = Layer((41, 200, 200), stride=(2, 2, 2), padding=(1, 1, 1))
    gather, scatter, counts, outputs = layer.rules(surface_points(layer.grid, 20000))
    steps = scheduled_pairs(gather, scatter, counts, len(outputs))[2]
    assert steps < 2 / 3 * 27 * len(outputs) / TILE_ROWS


def test_an_output_row_twice_in_a_group_is_named():
    with pytest.raises(lttune.Error, match="row 4 more than once in group 1"):
        schedule(np, np.array([0, 1, 2, 1]), np.array([4, 4, 3, 4]), [1, 3], 5)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([0, 5], r"gather\[1\] is 5, but in_rows is 5"),
        ([-1, 0], r"gather\[0\] is -1"),
        ([0, 2**32], r"gather\[1\] is 4294967296"),
        ([0.0, 1.0], "must hold integers"),
        ([0], "must list the 2 rows"),
    ],
)
def test_bad_rows_are_named(rows, message):
    with pytest.raises(lttune.Error, match=message):
        checked_rows(np, "gather", np.array(rows), 2, "in_rows", 5)


@pytest.mark.parametrize(
    ("counts", "message"),
    [
        ([], "1 to 4096 groups"),
        (3, "1 to 4096 groups"),
        ([1, -1], r"counts\[1\]"),
        ([1.5], "whole"),
    ],
)
def test_bad_counts_are_refused_before_the_gpu_is_asked(counts, message):
    with pytest.raises(lttune.Error, match=message):
        lttune.Rulebook([], [], counts, in_rows=1, out_rows=1)


@pytest.mark.parametrize("dtype", ["int8", "float16", "float32", "float64"])
def test_every_size_has_a_tile(dtype):
    for size in (0, 1, 3, 16, 17, 64, 65, 129, 10**6):
        assert gather_tiles.likely_tiles(dtype, size / 3, size, size)
