from pathlib import Path

import pytest

import lttune
from lttune.core.plan import KernelPlan, LtPlan
from lttune.kernels.grouped.gather import GENERAL_INT8
from lttune.ops.dense.float_gemm import PLAIN
from lttune.tuning.staleness import plan_is_gone
from tests.cache.samples import dequant, entry, write_cache

EXPERTS = "gather_gemm_scatter", "int8", "bfloat16", "experts8"
RULEBOOK = "gather_gemm_scatter", "float16", "float16", "groups27"
FLOAT = "gemm", "float16", "float16", ""
INT8_TILE = GENERAL_INT8


@pytest.mark.parametrize(
    ("kind", "plan", "is_gone"),
    [
        (dequant(), LtPlan(21), False),
        (EXPERTS, INT8_TILE, False),
        (EXPERTS, INT8_TILE.changed({"tile_m": 24}), True),
        (EXPERTS, LtPlan(21), True),
        (RULEBOOK, INT8_TILE, True),
        (FLOAT, PLAIN, False),
        (FLOAT, PLAIN.changed({"tile_m": 24}), True),
        (("kernel", "float32", "float32", "mine"), KernelPlan.of("mine", block=3), False),
    ],
)
def test_each_operation_knows_its_plans(kind, plan, is_gone):
    assert plan_is_gone(entry(kind=kind, plan=plan)) == is_gone


def test_the_shipped_cache_has_no_such_row():
    for card in "h100", "h200":
        assert not list(filter(plan_is_gone, lttune.load(f"{card}-llama-3.1-8b")))


@pytest.mark.parametrize(
    "aged",
    [
        lambda plan: KernelPlan("gone", plan.params),
        lambda plan: plan.changed({"tile_n": 7}),
        lambda plan: plan.changed({"retired": 1}),
        lambda plan: KernelPlan(plan.kernel, plan.params[1:]),
    ],
    ids=["kernel", "tile", "a setting more", "a setting less"],
)
def test_a_row_whose_plan_is_gone_is_tuned_again(tune, aged):
    tune()
    row = lttune.load("cache.csv").lookup(64, 1024, 2048, op="gemm_dequant")
    write_cache(Path("cache.csv"), [row._replace(plan=aged(row.plan))])
    assert "Tuning 1 problems" in tune().stderr
    assert lttune.load("cache.csv").lookup(64, 1024, 2048, op="gemm_dequant").plan == row.plan
    assert "Tuning 0 problems" in tune().stderr
