"""C++ picks the rows that Python picks."""

import itertools
import random

import pytest

import lttune
from lttune.cache.entry import Origin, Role, Source
from lttune.cache.selection import reaches_down_to, select
from lttune.core.plan import KernelPlan, LtPlan
from lttune.core.problem import Problem
from lttune.core.resources import data_folder
from lttune.errors import ArgumentError, MismatchError
from tests.cache.samples import A100, EARLY, FORMAT_1, H100, LATE, NEWER_H100, entry, write_cache
from tests.cpp.answers import entry_fields, plan_fields, python_entries

MACHINES = [H100, NEWER_H100, A100, Origin(Source.MEASURED, "NVIDIA H100 PCIe", "12.9.1"), Origin()]
HALF_FORMS = list(itertools.product(["float16"], ["float16", "float32"], ["", "bias"]))
KINDS = [
    *[("gemm", "int8", "int32", "")] * 4,
    *(("gemm", *form) for form in HALF_FORMS),
    *itertools.product(
        ["gemm_dequant"], ["int8"], ["bfloat16", "float16", "float32"], ["", "constant_weights"]
    ),
]
LAYERS = [(512, 1024), (1024, 512), (512, 512)]
FILTERS = {
    "dtype": ["int8", "int8", "float16"],
    "op": ["gemm", "gemm_dequant", "gemm_dequant"],
    "out_dtype": ["int32", "bfloat16", "float16"],
    "variant": ["bias", "constant_weights"],
    "gpu": ["NVIDIA H100", "h100", "A100", "pcie", "B200"],
    "cublaslt": ["12.9.1", "13.1.0", "12.9"],
}


def random_cache(path, rng, roles=tuple(Role)):
    """Few values for each part of the key, so that rows compete."""
    machines = rng.sample(MACHINES, rng.randint(1, 3))

    def row():
        attributes = [rng.randrange(70) for _ in range(9)]
        return entry(
            rng.choice([1, 4, 16, 100]),
            *rng.choice(LAYERS),
            kind=rng.choice(KINDS),
            plan=LtPlan(*attributes) if rng.random() < 0.8 else KernelPlan.of("decode", warps=8),
            time_ms=(time_ms := rng.randint(1, 99999) / 10**7),
            default_time_ms=rng.choice([None, time_ms, 2 * time_ms]),
            workspace_bytes=rng.randrange(2**34),
            role=rng.choice(roles),
            origin=rng.choice(machines),
            tuned_at=rng.choice(["", EARLY, LATE]),
        )

    return write_cache(path, [row() for _ in range(rng.choice([10, 40, 300]))])


def python_lookup(cache, shape, filters):
    try:
        return entry_fields(cache.lookup(*shape, **filters))
    except ArgumentError as error:
        choices = str(error).partition(" Choose ")[0]
        return (f"{choices} Choose one with gpu and cublaslt in lttune::Filters",)


def assert_same_lookups(loader, path, lookups):
    cache = lttune.load(path)
    expected = [python_lookup(cache, *lookup) for lookup in lookups]
    assert any(expected)
    questions = [("lookup", *shape, *itertools.chain(*by.items())) for shape, by in lookups]
    assert loader.answers(path, questions) == expected
    assert loader.entries(path) == python_entries(path)


@pytest.mark.parametrize("seed", range(25))
def test_lookups_in_a_random_cache(loader, path, seed):
    rng = random.Random(seed)
    lookups = [
        (
            (rng.choice([0, 1, 2, 4, 5, 16, 99, 100, 101, 2**40]), *rng.choice([*LAYERS, (8, 8)])),
            {name: rng.choice(values) for name, values in FILTERS.items() if rng.random() < 0.4},
        )
        for _ in range(300)
    ]
    assert_same_lookups(loader, random_cache(path, rng), lookups)


@pytest.mark.parametrize(
    "file", [FORMAT_1, data_folder("caches") / "h100-llama-3.1-8b.csv"], ids=lambda file: file.name
)
def test_lookups_around_every_row_of_a_measured_cache(loader, file):
    lookups = [
        ((e.m + step, e.k, e.n), {"op": e.problem.op})
        for e in lttune.load(file)
        for step in (-1, 0, 1)
    ]
    assert_same_lookups(loader, file, lookups)


def python_selection(cache, shape, here, form):
    try:
        row = select(cache, Problem(*shape, "gemm", *form), here, exact=form[0] != "int8")
    except MismatchError as error:
        return (str(error),)
    if row is None:
        if any(e.problem[1:5] == (*shape[1:], "gemm", form[0]) for e in cache):
            return ("the cache's rows are of another output dtype or variant",)
        return ("the cache has no gemm row for this K and N",)
    if shape[0] > 2 * row.m:
        return (f"the cache is tuned only up to M={row.m}",)
    if not reaches_down_to(row, shape[0]):
        return (f"the cache has no row near this M; the next is M={row.m}",)
    if isinstance(row.plan, KernelPlan):
        return ("the row is for lttune's decode kernel, which runs only from Python",)
    if row.speedup == 1 and row.m != shape[0]:
        return (f"the nearest row was tuned at M={row.m}, where the default won",)
    return f"tuned at M={row.m}", *plan_fields(row.plan)


@pytest.mark.parametrize("seed", range(25))
def test_a_program_gets_only_rows_of_its_own_machine(loader, path, seed):
    random_cache(path, random.Random(seed), (Role.BEST, Role.PADDLE))
    cache = lttune.load(path, on_mismatch="error")
    shapes = [(m, *layer) for m in (1, 3, 32, 33, 200, 201) for layer in [*LAYERS, (8, 8)]]
    calls = list(itertools.product(shapes, MACHINES[:-1], [("int8", "int32", ""), *HALF_FORMS]))
    questions = [("select", *shape, here.gpu, here.cublaslt, *form) for shape, here, form in calls]
    assert loader.answers(path, questions) == [python_selection(cache, *call) for call in calls]


@pytest.mark.parametrize("variant", ["row_scales", "constant_weights_row_scales"])
def test_a_program_gets_cublaslts_best_where_our_kernel_won(loader, path, variant):
    kind, ours = ("gemm", "float8_e4m3fn", "bfloat16", variant), KernelPlan.of("decode", warps=8)
    rows = (16, ours, Role.BEST), (16, LtPlan(1), Role.CUBLASLT), (32, LtPlan(2), Role.BEST)
    write_cache(
        path, [entry(m, 64, 64, kind=kind, plan=p, role=r, origin=H100) for m, p, r in rows]
    )
    question = "select", 16, 64, 64, H100.gpu, H100.cublaslt, *kind[1:3], "row_scales"
    assert loader.answers(path, [question]) == [("tuned at M=16", *plan_fields(LtPlan(1)))]
