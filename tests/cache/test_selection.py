import pytest

import lttune
from lttune.cache.entry import Origin, Role
from lttune.cache.lookup import Cache
from lttune.cache.selection import select
from lttune.core.plan import KernelPlan
from lttune.core.problem import Problem
from lttune.errors import ArgumentError, CacheWarning, MismatchError
from tests.cache.samples import A100, FORMAT_1, H100, NEWER_H100, dequant, entry

PROBLEM = Problem(1, 512, 1024)


@pytest.mark.parametrize("here", [H100, NEWER_H100, A100])
def test_each_machine_of_a_fleet_gets_its_own_row(here):
    cache = Cache(entry(origin=origin) for origin in (H100, NEWER_H100, A100, Origin()))
    assert select(cache, PROBLEM, here).origin == here


def test_an_untuned_layer_is_a_silent_miss():
    assert select(Cache([entry(k=64)], "error"), PROBLEM, A100) is None


@pytest.mark.parametrize("here", [NEWER_H100, A100])
@pytest.mark.parametrize(("on_mismatch", "expected"), [("default", None), ("use", entry())])
def test_a_mismatch_warns_once_and_names_both_sides(here, on_mismatch, expected):
    cache = Cache([entry()], on_mismatch)
    with pytest.warns(CacheWarning, match=f"{H100.machine}, but this is {here.machine}") as caught:
        assert [select(cache, Problem(m, 512, 1024), here) for m in (1, 2)] == [expected] * 2
    assert len(caught) == 1


def test_a_mismatch_can_be_an_error():
    cache = lttune.load(FORMAT_1, on_mismatch="error")
    with pytest.raises(MismatchError, match=r"H100.*but this is NVIDIA A100"):
        select(cache, Problem(1, 1024, 2048), A100)


def test_an_unknown_rule_is_refused():
    with pytest.raises(ArgumentError, match=r"on_mismatch must be one of .* not 'ignore'"):
        lttune.load(FORMAT_1, on_mismatch="ignore")


def test_our_kernels_serve_another_cublaslt_but_not_another_gpu():
    row = entry(plan=KernelPlan.of("decode"))
    cache = Cache([row], "error")
    assert select(cache, PROBLEM, NEWER_H100) == row
    with pytest.raises(MismatchError):
        select(cache, PROBLEM, A100)


def test_paddles_rows_serve_before_another_gpus():
    imported = entry(origin=Origin(), role=Role.PADDLE)
    assert select(Cache([entry(), imported], "error"), PROBLEM, A100) == imported


@pytest.mark.parametrize(
    ("asked", "served"),
    [
        (dequant("float16"), dequant("float16")),
        (dequant("float16", "constant_weights"), dequant("float16")),
        (dequant("bfloat16", "constant_weights"), dequant("bfloat16", "constant_weights")),
        (dequant("float32"), dequant("bfloat16")),
    ],
)
def test_the_closest_epilogue_serves(asked, served):
    kinds = dequant("float16"), dequant("bfloat16"), dequant("bfloat16", "constant_weights")
    cache = Cache(entry(kind=kind) for kind in kinds)
    assert select(cache, Problem(1, 512, 1024, *asked), H100) == entry(kind=served)


def test_an_exact_row_has_the_problems_output_and_variant():
    row = entry(kind=("gemm", "float16", "float16", "bias"))
    asked, cache = row.problem._replace(m=1), Cache([row])
    assert select(cache, asked, H100, exact=True) == row
    for other in asked._replace(variant=""), asked._replace(out_dtype="float32"):
        assert select(cache, other, H100) == row
        assert select(cache, other, H100, exact=True) is None
