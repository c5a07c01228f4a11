"""The path of every call: look up, bind once, launch.

A call describes its arrays, and that description is the key to a prepared launch. All checking
and choosing happens the first time that a description is met.
"""

from collections.abc import Hashable, Sequence
from typing import Any

from lttune.cache.lookup import Cache
from lttune.core.call import Operands
from lttune.core.untracked import Untracked
from lttune.cuda import driver
from lttune.cuda.arrays import ArrayKind, dense_strides, describe
from lttune.ops import CALLS, OPERATIONS
from lttune.ops.arguments import Arguments, number_bits
from lttune.runtime import overlap, repeating
from lttune.runtime.caches import CacheInUse, cache_in_use, kept_until_reload
from lttune.runtime.ready import Ready

_OUT = Operands._fields.index("out")


class _Prepared(Untracked):
    ready: Ready
    output: tuple[Any, ...]  # The arguments that allocate it.
    numbers: tuple[tuple[int, str], ...]  # The operands that are no arrays.
    neighbours: overlap.Neighbours  # Empty unless the caller gives `out`.


@kept_until_reload
def _prepare(
    op: str, options: tuple[Hashable, ...], in_use: CacheInUse, *described: Any
) -> _Prepared:
    kind, layouts, alignments, out_dtype = described
    given = Arguments(kind, Operands(*layouts), Operands(*alignments), out_dtype)
    call = CALLS[op](given, *options)
    ready = Ready.of(driver.get_gpu(given.device), OPERATIONS[op, call.dtype], call, in_use)
    output = call.out_shape, dense_strides(call.out_shape), kind.dtype(call.out_dtype)
    return _Prepared(ready, output, given.numbers, overlap.neighbours(given))


def launch(kind: ArrayKind, ready: Ready, at: Sequence[int]) -> None:
    """On the current stream of the call's GPU, which must be the current one."""
    stream = kind.stream(ready.gpu.index)
    if ready.awaited:
        ready.catch_up(stream)
    launch_plan, scratch_bytes = (bound := ready.bound).launch, bound.scratch_bytes
    is_repeated, scratch, lent = bound.is_repeatable and not stream, 0, None
    if is_repeated and scratch_bytes <= repeating.SCRATCH_BYTES:
        scratch = repeating.thread.scratch.get(ready.gpu) or repeating.add_scratch(kind, ready.gpu)
    elif scratch_bytes:
        # It comes from the caller's allocator, which reuses it in the order of this stream.
        scratch = int(lent := kind.scratch(scratch_bytes, stream))
    try:
        if is_repeated:
            for each in repeating.packed(launch_plan, scratch, *at):
                if status := each.launch_kernel(each.config, each.handle, each.pointer, None):
                    raise driver.failure("cuLaunchKernelEx", status, each.build)
        else:
            launch_plan(stream, at, scratch)
    finally:
        if lent is not None:
            kind.release(lent)
    if ready.tally:
        ready.tally()


def run(
    op: str,
    given: Operands[Any],
    out_dtype: Any,
    options: tuple[Hashable, ...],
    cache: Cache | None,
) -> Any:
    """`options` are the operation's own."""
    kind, layouts, alignments, at = describe(given)
    prepared = _prepare(op, options, cache_in_use(cache), kind, layouts, alignments, out_dtype)
    ready = prepared.ready
    if not kind.is_current(ready.gpu.index):
        with kind.made_current(ready.gpu):
            return run(op, given, out_dtype, options, cache)
    for place, name in prepared.numbers:
        at[place] = number_bits(name, given[place])
    if (out := given.out) is None:
        out = kind.empty(*prepared.output)
        at[_OUT] = kind.address(out)
    else:
        overlap.check(prepared.neighbours, at)
    launch(kind, ready, tuple.__new__(Operands, at))
    return out
