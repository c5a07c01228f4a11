import pytest

from lttune.cache.columns import COLUMNS, to_cells
from lttune.cache.entry import Origin, Role, Settings, Source
from lttune.cache.reading import read
from lttune.core.plan import KernelPlan, LtPlan
from tests.cache.samples import dequant, entry, write_cache

ALL_DISTINCT = LtPlan(
    algo_id=39,
    swizzle=1,
    custom_option=3,
    tile=20,
    split_k=-1,
    reduction=2,
    stages=36,
    cluster_shape=18,
    inner_shape=4,
)


def test_the_first_twelve_columns_are_paddles():
    assert ",".join(COLUMNS[:12]) == (
        "M,K,N,algoId,swizzle,customOption,tile,splitK_val,reductionScheme,stages,"
        "workspaceSize,time"
    )


def test_each_attribute_goes_to_its_column():
    cells = to_cells(entry(7, plan=ALL_DISTINCT, workspace_bytes=64))
    assert tuple(cells) == COLUMNS
    assert list(cells.values())[:12] == [7, 512, 1024, 39, 1, 3, 20, -1, 2, 36, 64, 0.01]
    assert (cells["clusterShape"], cells["innerShape"], cells["kernel"]) == (18, 4, None)


def test_a_kernel_leaves_cublaslts_columns_empty():
    cells = to_cells(entry(plan=KernelPlan.of("decode", warps=8, depth=2)))
    assert (cells["kernel"], cells["params"]) == ("decode", "depth=2 warps=8")
    assert {cells[name] for name in (*COLUMNS[3:10], "clusterShape", "innerShape")} == {None}


@pytest.mark.parametrize(
    "original",
    [
        entry(plan=ALL_DISTINCT, workspace_bytes=2**32, time_ms=1 / 3),
        entry(plan=KernelPlan.of("hopper", tile_m=64, split_k=-1), kind=dequant()),
        entry(plan=KernelPlan.of("plain"), kind=dequant("float32", "constant_weights")),
        entry(role=Role.PADDLE, checked_for="M=1..32 512x1024 500x1000"),
        entry(default_time_ms=2e-7, noise=0.0),
        entry(origin=Origin(), tuned_at=""),
        entry(origin=Origin(Source.REPLAYED, 'GPU, "é"', "13.1.0", Settings(0, True, True))),
        entry(origin=Origin(Source.REPLAYED, "=A1", "@B2")),
    ],
)
def test_round_trip(path, original):
    assert read(write_cache(path, [original])).entries == [original]
