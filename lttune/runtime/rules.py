"""The rules of `gather_gemm_scatter`, prepared once for several calls."""

import weakref
from collections import namedtuple
from contextlib import suppress
from typing import Any

from lttune.core.problem import checked_int
from lttune.core.variant import MAX_GROUPS
from lttune.cuda import driver
from lttune.cuda.arrays import device_of, to_cupy
from lttune.cuda.driver import Gpu
from lttune.cuda.libraries import cupy_errors, load_cupy
from lttune.errors import ArgumentError, Error
from lttune.kernels.grouped import decode, route, rulebook
from lttune.ops.arguments import MAX_ROWS, Arguments
from lttune.ops.gather.arguments import Rules, choices_of
from lttune.runtime.glue import Glue, run_glue


def _count(name: str, value: Any) -> int:
    count = checked_int(name, value)
    if not 0 <= count <= MAX_ROWS:
        raise ArgumentError(f"{name} must be from 0 to {MAX_ROWS}, not {count}")
    return count


def _rows(name: str, given: Any, pairs: int) -> Any:
    if (rows := to_cupy(name, given)).shape != (pairs,):
        wanted = f"the {pairs} rows that counts adds up to"
        raise ArgumentError(f"{name} must list {wanted}, not {list(rows.shape)}")
    if pairs and rows.dtype.kind not in "iu":
        raise ArgumentError(f"{name} must hold integers, not {rows.dtype}")
    return rows


def _release(gpu: Gpu, _arrays: object) -> None:
    """The pool would lend their memory out again while a launch on another stream reads it."""
    with suppress(Error), gpu.active():
        driver.call("cuCtxSynchronize")


class Rulebook:
    """For each group i and each of its pairs j: out[scatter[j]] += x[gather[j]] @ w[i].

    `gather` and `scatter` list the pairs group by group, and `counts` says how many each group
    has. They may be lists, or arrays of NumPy, CuPy or PyTorch. x has `in_rows` rows and the
    result `out_rows`. An index out of range, or an output row twice in one group, is an error.

    It lives on the GPU of `gather`, else the current one. Making it waits for that GPU, so do it
    outside graph capture, and keep it for as long as a graph uses it.
    """

    def __init__(
        self, gather: Any, scatter: Any, counts: Any, *, in_rows: int, out_rows: int
    ) -> None:
        in_rows, out_rows = _count("in_rows", in_rows), _count("out_rows", out_rows)
        listed = counts.tolist() if hasattr(counts, "tolist") else counts
        if not isinstance(listed, list | tuple) or not 1 <= len(listed) <= MAX_GROUPS:
            raise ArgumentError(f"counts must list the pairs of 1 to {MAX_GROUPS} groups")
        sizes = [_count(f"counts[{group}]", count) for group, count in enumerate(listed)]
        pairs = _count("the sum of counts", sum(sizes))

        device = device_of(gather)
        gpu, cupy = driver.current_gpu() if device < 0 else driver.get_gpu(device), load_cupy()
        with cupy.cuda.Device(gpu.index), gpu.active(), cupy_errors("preparing a rulebook"):
            gather, scatter = _rows("gather", gather, pairs), _rows("scatter", scatter, pairs)
            schedule, arrays = rulebook.schedule(gpu, gather, scatter, sizes, in_rows, out_rows)
        weakref.finalize(self, _release, gpu, arrays).atexit = False
        self._parts: tuple[Any, ...] = (
            Rules(schedule, len(sizes), pairs, in_rows, out_rows, gpu.index),
        )


_Experts = namedtuple("_Experts", "experts")


def _sorting(gpu: Gpu, given: Arguments, count: int) -> Glue:
    choices = choices_of(given, "experts", count)
    if decode.are_few(choices.slots, count):
        return Glue([], None)
    return Glue([((route.sorted_bytes(choices),), "int8")], route.bind(gpu, choices))


class Routing:
    """The experts that tokens chose, of `count` in all, sorted once for a layer's projections.

    `experts` is int32 or int64 [tokens, top_k] on the GPU. It is sorted now, on the current stream
    and without waiting. So make a Routing wherever `experts` is made, inside a graph too, and do
    not change that while it is in use. A few tokens need no sorting, and get none.
    """

    def __init__(self, experts: Any, count: int) -> None:
        if not 1 <= (count := checked_int("count", count)) <= MAX_GROUPS:
            raise ArgumentError(f"count must be from 1 to {MAX_GROUPS}, not {count}")
        if device_of(experts) < 0:
            raise ArgumentError("experts must be a CuPy array or a PyTorch tensor on the GPU")
        made = run_glue(_sorting, _Experts, (experts,), (count,))
        self._parts: tuple[Any, ...] = count, experts, *made
