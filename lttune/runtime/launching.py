"""The path of every call: look up, bind once, launch.

A call describes its arrays, and that description is the key to a prepared launch. All checking
and choosing happens the first time that a description is met.
"""

from array import array
from collections.abc import Callable, Hashable
from functools import lru_cache
from typing import Any, NamedTuple

from lttune.cache.lookup import Cache
from lttune.core.call import Operands
from lttune.cuda import driver
from lttune.cuda.arrays import describe
from lttune.cuda.driver import Gpu
from lttune.cuda.machine import machine_of
from lttune.kernels.binding import Bound
from lttune.ops import CALLS, OPERATIONS
from lttune.ops.arguments import Arguments
from lttune.runtime.caches import CacheInUse, cache_in_use, rows_of
from lttune.runtime.choice import choose, log_choice
from lttune.runtime.recording import current_recorder

_OUT = Operands._fields.index("out")


class _Prepared(NamedTuple):
    gpu: Gpu
    context: int
    shape: tuple[int, int]
    dtype: Any
    numbers: tuple[int, ...]  # The places of the operands that are no arrays.
    bound: Bound
    tally: Callable[[], None] | None  # Set while shapes are being recorded.


@lru_cache(maxsize=2**14)
def _prepare(op: str, option: Hashable, in_use: CacheInUse, *described: Any) -> _Prepared:
    kind, layouts, alignments, out_dtype = described
    given = Arguments(kind, Operands(*layouts), Operands(*alignments), out_dtype)
    call = CALLS[op](given, option)
    gpu, bound, tally = driver.get_gpu(given.device), Bound(lambda *_: None), None
    if all(call.out_shape):
        operation, rows = OPERATIONS[op, call.dtype], rows_of(in_use)
        with gpu.preparing():
            choice = choose(operation, call, rows, machine_of(gpu))
            bound = operation.bind(machine_of(gpu), call, choice.plan)
        log_choice(choice, rows)
        if choice._problem.operations and (recorder := current_recorder()):
            tally = recorder.counter(choice._problem, choice.cached)
    numbers = tuple([at for at, layout in enumerate(layouts) if isinstance(layout, type)])
    context, dtype = driver.primary_context(gpu.index), kind.dtype(call.out_dtype)
    return _Prepared(gpu, context, call.out_shape, dtype, numbers, bound, tally)


def run(
    op: str,
    given: Operands[Any],
    out_dtype: Any,
    option: Hashable,
    cache: Cache | None,
) -> Any:
    """`option` is the operation's own."""
    kind, layouts, alignments, at = describe(given)
    gpu, context, shape, dtype, numbers, (launch, scratch_bytes), tally = _prepare(
        op, option, cache_in_use(cache), kind, layouts, alignments, out_dtype
    )
    if driver.current_context() != context:
        with gpu.active():
            return run(op, given, out_dtype, option, cache)
    for place in numbers:
        at[place] = int.from_bytes(array("f", [given[place]]), "little")
    if (out := given.out) is None:
        out = kind.empty(shape, dtype)
        at[_OUT] = kind.address(out)
    # Scratch comes from the caller's allocator, which frees it in the order of this stream.
    _owner, scratch = kind.scratch(scratch_bytes) if scratch_bytes else (None, 0)
    launch(kind.stream(gpu.index), tuple.__new__(Operands, at), scratch)
    if tally:
        tally()
    return out
