"""The path of every call: look up, bind once, launch.

A call describes its arrays, and that description is the key to a prepared launch. All checking
and choosing happens the first time that a description is met.
"""

import os
from array import array
from collections.abc import Callable, Hashable
from functools import lru_cache
from numbers import Real
from typing import Any, NamedTuple

from lttune.cache.lookup import Cache
from lttune.cuda import driver
from lttune.cuda.arrays import ArrayKind, kind_of
from lttune.cuda.driver import Gpu
from lttune.kernels.call import Bound, Call
from lttune.ops import GATHER, GEMM, GEMM_DEQUANT, OPERATIONS
from lttune.ops.arguments import Alignments, Checker, Described
from lttune.ops.dense.arguments import dequant_call, gemm_call
from lttune.ops.gather.arguments import gather_call
from lttune.ops.gather.plans import GatherCall
from lttune.runtime.choice import CACHE_VARIABLE, choose, log_choice, wrong_cache
from lttune.runtime.recording import current_recorder

# No plan asks for more alignment than this, and fresh arrays have it.
FULL_ALIGNMENT = 256
_CALLS: dict[str, Callable[..., Call | GatherCall]] = {
    GEMM.name: gemm_call,
    GEMM_DEQUANT.name: dequant_call,
    GATHER.name: gather_call,
}


class _Prepared(NamedTuple):
    gpu: Gpu
    context: int | None
    shape: tuple[int, int]
    dtype: Any
    bound: Bound
    tally: Callable[[], None] | None  # Set while shapes are being recorded.


@lru_cache(maxsize=2**14)
def _prepare(
    op: str,
    kind: ArrayKind,
    tuned: Cache | str | None,
    out_dtype: Any,
    option: Hashable,
    alignments: tuple[int, int, int],
    *arrays: Described,
) -> _Prepared:
    call = _CALLS[op](kind, out_dtype, option, Alignments(*alignments), *arrays)
    gpu = driver.get_gpu(Checker(kind, arrays[0]).device)
    bound, tally = Bound(lambda *_: None), None
    if all(call.out_shape):
        with gpu.preparing():
            choice, bound = choose(OPERATIONS[op, call.dtype], gpu, call, tuned)
        log_choice(choice, tuned)
        if choice._problem.operations and (recorder := current_recorder()):
            tally = recorder.counter(choice._problem, choice.cached)
    context = driver.primary_context(gpu.index)
    return _Prepared(gpu, context, call.out_shape, kind.dtype(call.out_dtype), bound, tally)


def run(
    op: str, arrays: tuple[Any, ...], out_dtype: Any, option: Hashable, tuned: Cache | None
) -> Any:
    """`arrays` is x, w, out, w_scale, x_scale and bias, and `option` the operation's own."""
    x, out = arrays[0], arrays[2]
    x_type: type = type(x)
    kind = kind_of(x_type)
    described: list[Described] = [None] * len(arrays)
    at = [0] * len(arrays)
    array_type, layout_of, address_of = kind.array_type, kind.layout, kind.address
    for i, given in enumerate(arrays):
        if given is None:
            continue
        if isinstance(given, array_type):
            described[i], at[i] = layout_of(given), address_of(given)
        else:
            described[i] = (
                array("f", [float(given)]).tobytes() if isinstance(given, Real) else type(given)
            )
    if tuned is not None and not isinstance(tuned, Cache):
        raise wrong_cache(tuned)

    inputs, output = at[0] | at[1] | FULL_ALIGNMENT, at[2] | FULL_ALIGNMENT
    terms = at[3] | at[4] | at[5] | 16
    gpu, context, shape, dtype, (launch, scratch_bytes), tally = _prepare(
        op,
        kind,
        os.environ.get(CACHE_VARIABLE) if tuned is None else tuned,
        out_dtype,
        option,
        (inputs & -inputs, output & -output, terms & -terms),
        *described,
    )
    if driver.current_context() != context:
        with gpu.active():
            return run(op, arrays, out_dtype, option, tuned)
    if out is None:
        out = kind.empty(shape, dtype)
        at[2] = address_of(out)
    # Scratch comes from the caller's allocator, which frees it in the order of this stream.
    _owner, scratch = kind.scratch(scratch_bytes) if scratch_bytes else (None, 0)
    launch(kind.stream(gpu.index), at, scratch)
    if tally:
        tally()
    return out
