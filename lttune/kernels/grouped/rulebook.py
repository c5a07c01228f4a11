"""The launches of cuda_src/gather/rulebook.cu, from a rulebook's pairs to its schedule."""

import itertools
import math
from array import array
from collections.abc import Sequence
from typing import Any

from lttune.core.grouped_call import Schedule
from lttune.cuda import driver
from lttune.cuda.driver import Gpu
from lttune.cuda.functions import Function
from lttune.cuda.libraries import load_cupy
from lttune.cuda.nvrtc import Build
from lttune.errors import ArgumentError

BUILD = Build("gather/rulebook")
_THREADS, TILE_ROWS, _REPORT_WORDS = 1024, 64, 4  # As in rulebook.cu.
_WORK = ("report", "keys", "tile_groups", "places", "ends", "key_bits")


def key_bits(counts: Sequence[int], width: int) -> list[int]:
    """A tile takes a step for each group that any of its rows uses, so rows are sorted by the
    groups that they use. The rarest group counts most, as it wastes most where it strays. More
    groups than `width` share bits, which only sorts less well.
    """
    groups = len(counts)
    commonest = sorted(range(groups), key=counts.__getitem__, reverse=True)
    bits = {group: rank * min(groups, width) // groups for rank, group in enumerate(commonest)}
    return [bits[group] for group in range(groups)]


def _words(cupy: Any, *counts: int) -> tuple[Any, list[int]]:
    """One array for several lists of int32, and the address of each."""
    words = cupy.empty(sum(counts), "int32")
    return words, [words.data.ptr + 4 * start for start in (0, *itertools.accumulate(counts[:-1]))]


def schedule(
    gpu: Gpu, gather: Any, scatter: Any, counts: Sequence[int], in_rows: int, out_rows: int
) -> tuple[Schedule, tuple[Any, ...]]:
    """Returns it and the arrays that hold it, once CuPy's current stream has made them.

    `gather` and `scatter` are CuPy's vectors of integers.
    """
    cupy, pairs, groups = load_cupy(), len(gather), len(counts)
    dtype = "int32" if gather.dtype == scatter.dtype == "int32" else "int64"
    gather, scatter = (cupy.ascontiguousarray(rows, dtype) for rows in (gather, scatter))
    tiles, key_words = math.ceil(out_rows / TILE_ROWS), 1 if groups <= 32 else 2
    ends = list(itertools.accumulate(counts))
    of_groups, report = (
        array("i", ends + key_bits(counts, 32 * key_words)),
        array("i", [0] * _REPORT_WORDS),
    )
    sizes = _REPORT_WORDS, key_words * out_rows, tiles * math.ceil(groups / 32), out_rows
    work, work_at = _words(cupy, *sizes, groups, groups)
    of_tiles, (first_steps, rows) = _words(cupy, tiles + 1, tiles * TILE_ROWS)
    lists, stream = Schedule(first_steps, out_rows=rows), cupy.cuda.get_current_stream()
    work.data.memset_async(0, work.nbytes, stream)
    fields = dict(zip(_WORK, work_at, strict=True))
    driver.call(
        "cuMemcpyHtoDAsync", fields["ends"], of_groups.buffer_info()[0], 8 * groups, stream.ptr
    )
    fields |= {"gather": gather.data.ptr, "scatter": scatter.data.ptr, "order": 0}
    fields |= {"pairs": pairs, "groups": groups, "in_count": in_rows, "out_count": out_rows}
    fields |= {"index_bytes": gather.itemsize, "key_words": key_words}

    def launch(name: str, threads: int) -> None:
        function, blocks = Function(gpu, BUILD, _THREADS, name=name), math.ceil(threads / _THREADS)
        launcher = function.launcher(max(1, blocks), (*lists._fields, *fields), {})
        launcher(stream.ptr, (*lists, *fields.values()))

    def read_report() -> Sequence[int]:
        to = report.buffer_info()[0]
        driver.call("cuMemcpyDtoHAsync", to, fields["report"], 4 * _REPORT_WORDS, stream.ptr)
        stream.synchronize()
        return report

    launch("make_keys", pairs)
    order = cupy.ndarray(out_rows, f"uint{32 * key_words}", work.data + 4 * _REPORT_WORDS).argsort()
    fields["order"] = order.data.ptr
    launch("place_rows", tiles * TILE_ROWS)
    launch("mark_tiles", pairs)
    launch("count_steps", 1)
    bad_gather, bad_scatter, _, steps = read_report()
    if bad_gather:
        found = f"gather[{pairs - bad_gather}] is {gather[-bad_gather]}"
        raise ArgumentError(f"{found}, but in_rows is {in_rows}")
    if bad_scatter:
        found = f"scatter[{pairs - bad_scatter}] is {scatter[-bad_scatter]}"
        raise ArgumentError(f"{found}, but out_rows is {out_rows}")

    of_steps, (step_groups, sources) = _words(cupy, steps, steps * TILE_ROWS)
    of_steps.data.memset_async(0xFF, of_steps.nbytes, stream)
    lists = lists._replace(step_groups=step_groups, in_rows=sources)
    launch("fill_steps", pairs)
    if repeated := read_report()[2]:
        group = sum(end <= pairs - repeated for end in ends)
        row = scatter[-repeated]
        raise ArgumentError(f"scatter lists row {row} more than once in group {group}")
    return lists, (of_tiles, of_steps)
