"""`explain`: the plan that a call would get, without running it."""

from typing import Any

from lttune.cache.lookup import Cache
from lttune.core.dtypes import DEQUANT_DTYPES, dtype_name
from lttune.core.problem import Shape
from lttune.core.variant import asked_variant, checked_form
from lttune.cuda import compiling, driver
from lttune.cuda.machine import machine_of
from lttune.errors import ArgumentError
from lttune.ops import GEMM, NAMES, operation_of, problems_of
from lttune.runtime.caches import cache_in_use, rows_of
from lttune.runtime.choice import Choice, choose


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
    of `tune`. It waits for the plan to compile, so that the next such call runs it.
    """
    in_use = cache_in_use(cache)
    if op not in NAMES:
        raise ArgumentError(f"op must be {' or '.join(NAMES)}, not {op!r}")
    form = checked_form(dtype, "", asked_variant(bias, scales, groups, experts))
    has_one_output = (op, form[0]) == (GEMM.name, "int8")
    if (out_dtype := dtype_name(out_dtype)) not in DEQUANT_DTYPES and not has_one_output:
        raise ArgumentError(f"out_dtype must be {' or '.join(DEQUANT_DTYPES)}, not {out_dtype}")
    (problem,) = problems_of([Shape.checked(m, k, n, *form)], (op,), out_dtype, constant_weights)
    operation = operation_of(problem)
    gpu = driver.current_gpu()
    call = operation.tuned_call(problem)
    with gpu.preparing():
        choice = choose(operation, call, rows_of(in_use), machine_of(gpu))
    compiling.compile_all(gpu, operation.builds(call, choice.plan))
    return choice
