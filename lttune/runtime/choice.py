"""Which plan a call gets, and why."""

import logging
import os
from dataclasses import dataclass, field
from functools import cache
from typing import Any, TypeVar

from lttune.cache.entry import Origin, Source
from lttune.cache.lookup import Cache, load
from lttune.cache.selection import select
from lttune.core.forms import asked_variant, checked_form, dtype_name
from lttune.core.plan import Plan
from lttune.core.problem import DEQUANT_DTYPES, Problem, Shape
from lttune.cuda import driver
from lttune.cuda.driver import Gpu
from lttune.cuda.lt import cublaslt
from lttune.errors import ArgumentError, CudaError, TuningError
from lttune.kernels.call import Bound
from lttune.ops import GEMM, NAMES, operation_of, problems_of
from lttune.ops.operation import Runnable

CACHE_VARIABLE = "LTTUNE_CACHE"
# Far beyond its M, a row says nothing: a plan for 64 tokens can be many times too slow at 4096.
_MAX_M_FACTOR = 2

_Call = TypeVar("_Call")
load_once = cache(load)


@dataclass(frozen=True)
class Choice:
    _problem: Problem = field(repr=False)
    plan: Plan
    cached: bool
    reason: str

    def __str__(self) -> str:
        return f"{self._problem} runs {self.plan}, {self.reason}"


def choose(
    operation: Runnable[_Call], gpu: Gpu, call: _Call, tuned: Cache | str | None
) -> tuple[Choice, Bound]:
    """`tuned` is a cache or a file's name. The GPU must be the current one."""
    problems = operation.problems(call)
    asked, exact = problems[0], operation.needs_exact_row
    miss = "no cache is in use"
    if isinstance(tuned, Cache) or tuned:
        rows = tuned if isinstance(tuned, Cache) else load_once(tuned)
        here = Origin(Source.MEASURED, gpu.name, cublaslt.version())
        entries = (select(rows, problem, here, exact) for problem in problems)
        if (entry := next(filter(None, entries), None)) is None:
            key = "K, N, output dtype and variant" if exact else "K and N"
            miss = f"the cache has no row for this {key} on this machine"
        elif asked.m > _MAX_M_FACTOR * entry.m:
            miss = f"the cache is tuned only up to M={entry.m}"
        elif not operation.suits(gpu, call, entry):
            miss = f"the plan tuned at M={entry.m} would leave SMs idle at this M ({entry.plan})"
        elif bound := operation.bind(gpu, call, entry.plan):
            reason = f"tuned at M={entry.m} for {entry.problem.op}"
            return Choice(asked, entry.plan, True, reason), bound
        else:
            miss = f"the cached plan does not fit this call ({entry.plan})"
    if (default := operation.default(gpu, call)) is None:
        raise TuningError(f"{asked} must be tuned first: {miss}")
    if (bound := operation.bind(gpu, call, default)) is None:
        raise CudaError(f"the default plan, {default}, does not fit {asked}")
    return Choice(asked, default, False, f"the default, as {miss}"), bound


def log_choice(choice: Choice, tuned: Cache | str | None) -> None:
    is_miss = not choice.cached and tuned not in (None, "")
    logging.getLogger("lttune").log(logging.INFO if is_miss else logging.DEBUG, "%s", choice)


def wrong_cache(given: object) -> ArgumentError:
    return ArgumentError(f"cache must come from lttune.load or lttune.tune, not be {given!r}")


def explain(
    m: int,
    k: int,
    n: int,
    *,
    op: str = "gemm_dequant",
    out_dtype: Any = "bfloat16",
    constant_weights: bool = False,
    cache: Cache | None = None,
    dtype: Any = "int8",
    bias: bool = False,
    scales: str = "tensor",
    groups: int | None = None,
    experts: int | None = None,
) -> Choice:
    """Say which plan a call on contiguous arrays gets on the current GPU, and why.

    The result prints as one line, and has `plan`, `cached` and `reason`. The arguments are those
    of `tune`.
    """
    if cache is not None and not isinstance(cache, Cache):
        raise wrong_cache(cache)
    if op not in NAMES:
        raise ArgumentError(f"op must be {' or '.join(NAMES)}, not {op!r}")
    form = checked_form(dtype, "", asked_variant(bias, scales, groups, experts))
    has_one_output = (op, form[0]) == (GEMM.name, "int8")
    if (out_dtype := dtype_name(out_dtype)) not in DEQUANT_DTYPES and not has_one_output:
        raise ArgumentError(f"out_dtype must be {' or '.join(DEQUANT_DTYPES)}, not {out_dtype}")
    (problem,) = problems_of([Shape.checked(m, k, n, *form)], (op,), out_dtype, constant_weights)
    operation = operation_of(problem)
    gpu, tuned = driver.current_gpu(), os.environ.get(CACHE_VARIABLE) if cache is None else cache
    with gpu.preparing():
        return choose(operation, gpu, operation.tuned_call(problem), tuned)[0]
