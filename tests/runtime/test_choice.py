"""The policy, as a table. It is given a machine, and touches no GPU."""

from types import SimpleNamespace

import pytest

from lttune.cache.entry import Entry, Origin, Role, Source
from lttune.cache.lookup import Cache
from lttune.core.call import Call
from lttune.core.plan import Fit, KernelPlan, LtPlan
from lttune.core.problem import Problem
from lttune.cuda.driver import passing_for
from lttune.cuda.machine import Machine
from lttune.errors import CacheWarning
from lttune.ops import operation_of
from lttune.runtime.choice import choose
from tests.dry_gpu import A100, H100, T4

PICK, TUNED, REFUSED = LtPlan(21), LtPlan(39), LtPlan(9999)
TILE = {"tile_m": 256, "tile_n": 128, "tile_k": 128, "groups": 2, "swapped": 0, "pingpong": 0}
REST = {"cluster_m": 2, "cluster_n": 1, "split_k": 1, "pipeline_kib": 221, "band": 4}
WIDE = KernelPlan.of("hopper", **TILE, **REST)
DEQUANT, GEMM = ("gemm_dequant", "int8", "bfloat16"), ("gemm", "int8", "int32")
CONSTANT = *DEQUANT, "constant_weights"
BF16, FP8 = ("gemm", "bfloat16", "bfloat16"), ("gemm", "float8_e4m3fn", "bfloat16")
EARLY_FP8 = *FP8, "constant_weights"


class Answers(SimpleNamespace):
    __hash__ = object.__hash__


ANSWERS = Answers(heuristic=lambda *_: [PICK], fit=lambda plan: None if plan == REFUSED else Fit())


def row(m, form, plan, speedup=None, role=Role.BEST, gpu=H100):
    origin = Origin(Source.MEASURED, gpu.name, "13.1.0") if gpu else Origin()
    return Entry(Problem(m, 14336, 4096, *form), plan, 1.0, 0, role, origin, "", speedup)


def chosen(m, form, rows, gpu=H100, **more):
    problem, machine = Problem(m, 14336, 4096, *form), Machine(gpu, "13.1.0", lambda _: ANSWERS)
    cache = None if rows is None else Cache(rows)
    return choose(operation_of(problem), Call.dense(problem), cache, machine, **more)


@pytest.mark.parametrize(
    ("m", "form", "rows", "plan", "reason"),
    [
        (1, DEQUANT, None, "decode", "no cache is in use"),
        (64, DEQUANT, [], "hopper", "no row for this K and N"),
        (64, GEMM, None, PICK, "no cache is in use"),
        (50, GEMM, [row(32, GEMM, PICK), row(64, GEMM, TUNED)], TUNED, "tuned at M=64"),
        (128, GEMM, [row(64, GEMM, TUNED)], TUNED, "tuned at M=64"),
        (129, GEMM, [row(64, GEMM, TUNED)], PICK, "only up to M=64"),
        (64, GEMM, [row(64, GEMM, REFUSED)], PICK, "does not fit"),
        (64, DEQUANT, [row(64, DEQUANT, KernelPlan.of("gone"))], "hopper", "does not fit"),
        (64, DEQUANT, [row(64, DEQUANT, TUNED)], TUNED, "tuned at M=64"),
        (64, (*DEQUANT[:2], "float16"), [row(64, DEQUANT, TUNED)], TUNED, "tuned at M=64"),
        (64, (*BF16, "bias"), [row(64, (*BF16, "bias"), TUNED)], TUNED, "tuned at M=64"),
        (64, (*BF16, "bias"), [row(64, BF16, TUNED)], PICK, "output dtype and variant"),
        (64, FP8, [row(64, EARLY_FP8, PICK), row(64, FP8, TUNED)], TUNED, "tuned at M=64"),
        (64, EARLY_FP8, [row(64, EARLY_FP8, TUNED), row(64, FP8, PICK)], TUNED, "tuned at M=64"),
        # A cache is never worse than none.
        (4, DEQUANT, [row(4, GEMM, TUNED)], "decode", "only gemm rows"),
        (64, GEMM, [row(64, GEMM, TUNED, role=Role.PADDLE, gpu=None)], PICK, "Paddle's rows"),
        (4, DEQUANT, [row(4, GEMM, TUNED, role=Role.PADDLE, gpu=None)], "decode", "only gemm rows"),
        (4, DEQUANT, [row(2048, DEQUANT, WIDE)], "decode", "no row near this M"),
        (1, DEQUANT, [row(8, DEQUANT, TUNED)], TUNED, "tuned at M=8"),
        (65, GEMM, [row(64, GEMM, TUNED), row(4096, GEMM, REFUSED)], TUNED, "tuned at M=64"),
        (4, CONSTANT, [row(2048, CONSTANT, WIDE), row(4, DEQUANT, TUNED)], TUNED, "tuned at M=4"),
        (2048, CONSTANT, [row(1, CONSTANT, TUNED), row(2048, DEQUANT, WIDE)], WIDE, "tuned at"),
        (2048, CONSTANT, [row(2048, DEQUANT, WIDE, 1.02)], "hopper", "too small to carry over"),
        (2048, CONSTANT, [row(2048, DEQUANT, WIDE, 1.1)], WIDE, "tuned at"),
        (2048, DEQUANT, [row(2048, CONSTANT, WIDE, 1.2)], "hopper", "other tiles win"),
        (2048, CONSTANT, [row(2048, CONSTANT, WIDE, 1.02)], WIDE, "tuned at"),
        # A tile is passed over where its last wave wastes more than it gained.
        (2048, DEQUANT, [row(2048, DEQUANT, WIDE, 1)], WIDE, "tuned at M=2048"),
        (2000, DEQUANT, [row(2048, DEQUANT, WIDE, 1.01)], WIDE, "tuned at M=2048"),
        (1100, DEQUANT, [row(2048, DEQUANT, WIDE, 1)], "hopper", "SMs idle"),
        (1500, DEQUANT, [row(2048, DEQUANT, WIDE, 1.01)], "hopper", "SMs idle"),
        (1500, DEQUANT, [row(2048, DEQUANT, WIDE, 1.3)], WIDE, "tuned at M=2048"),
        (1100, DEQUANT, [row(2048, DEQUANT, WIDE)], WIDE, "tuned at M=2048"),
        # A win over one default says nothing about another.
        (1900, DEQUANT, [row(2048, DEQUANT, WIDE, 1.3)], "hopper", "never raced this M's default"),
        (40, GEMM, [row(64, GEMM, TUNED, 1)], PICK, "tuned at M=64 for gemm, where the default"),
        (40, BF16, [row(64, BF16, TUNED, 1)], PICK, "tuned at M=64 for gemm, where the default"),
        (40, GEMM, [row(64, GEMM, TUNED, 1.05)], TUNED, "tuned at M=64"),
    ],
)
def test_on_hopper(m, form, rows, plan, reason):
    choice = chosen(m, form, rows)
    assert plan in (choice.plan, choice.plan.family)
    assert reason in choice.reason
    assert choice.cached == reason.startswith("tuned")


def test_a_kernel_of_another_architecture_does_not_fit():
    choice = chosen(2048, DEQUANT, [row(2048, DEQUANT, WIDE, gpu=None)], A100)
    assert (choice.plan.family, choice.cached) == ("ampere", False)


@pytest.mark.parametrize(
    ("form", "rows", "gpu", "plan"),
    [
        (DEQUANT, None, T4, PICK),
        (DEQUANT, [row(64, GEMM, TUNED, gpu=T4)], T4, TUNED),
        (DEQUANT, [row(64, GEMM, TUNED, gpu=A100)], A100, "ampere"),
        (GEMM, [row(64, GEMM, TUNED, role=Role.PADDLE, gpu=None)], A100, TUNED),
    ],
)
def test_on_older_gpus(form, rows, gpu, plan):
    choice = chosen(64, form, rows, gpu)
    assert plan in (choice.plan, choice.plan.family)


@pytest.mark.parametrize(("gpu", "kernel"), [(H100, "hopper"), (T4, "plain")])
@pytest.mark.parametrize("form", [GEMM, DEQUANT])
def test_cublaslt_never_gets_int8_rows_that_start_within_a_word(form, gpu, kernel):
    problem, machine = Problem(64, 14336, 4096, *form), Machine(gpu, "13.1.0", lambda _: ANSWERS)
    call, rows = Call.dense(problem)._replace(x_alignment_bytes=2), [row(64, form, TUNED, gpu=gpu)]
    assert choose(operation_of(problem), call, Cache(rows), machine).plan.family == kernel


def test_the_rows_of_a_gpu_that_passes_for_another_are_not_the_real_ones():
    with pytest.warns(CacheWarning, match="as sm_80"):
        assert not chosen(64, GEMM, [row(64, GEMM, TUNED, gpu=passing_for(H100, "sm_80"))]).cached
