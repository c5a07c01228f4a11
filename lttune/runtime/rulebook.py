"""`Rulebook`: the pairs of rows of a sparse convolution, checked and scheduled once."""

from typing import Any

from lttune.core.problem import checked_int
from lttune.core.variant import MAX_GROUPS
from lttune.cuda import driver
from lttune.cuda.arrays import device_of, to_cupy
from lttune.cuda.libraries import cupy_errors, load_cupy
from lttune.errors import ArgumentError
from lttune.ops.arguments import MAX_ROWS
from lttune.ops.gather.arguments import Rules
from lttune.ops.gather.table import Table, checked_rows, schedule


def _count(name: str, value: Any) -> int:
    count = checked_int(name, value)
    if not 0 <= count <= MAX_ROWS:
        raise ArgumentError(f"{name} must be from 0 to {MAX_ROWS}, not {count}")
    return count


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
        with cupy.cuda.Device(gpu.index), cupy_errors("preparing a rulebook"):
            gather, scatter = to_cupy("gather", gather), to_cupy("scatter", scatter)
            gather = checked_rows(cupy, "gather", gather, pairs, "in_rows", in_rows)
            scatter = checked_rows(cupy, "scatter", scatter, pairs, "out_rows", out_rows)
            lists, tiles, steps = schedule(cupy, gather, scatter, sizes, out_rows)
            # A pool would lend the memory out again while a launch on another stream reads it.
            with cupy.cuda.using_allocator(None):
                self._lists = lists.copy()
            cupy.cuda.get_current_stream().synchronize()
        table = Table(self._lists.data.ptr, tiles, steps)
        self._rules = Rules(table, len(sizes), pairs, in_rows, out_rows, gpu.index)
