"""The row that a running program gets: one tuned on its own GPU and cuBLASLt version."""

import warnings
from bisect import bisect_left
from collections.abc import Sequence
from functools import lru_cache
from operator import attrgetter
from weakref import WeakKeyDictionary

from lttune.cache.entry import Entry, Origin
from lttune.cache.lookup import Cache, at_or_above, sweeps
from lttune.core.plan import KernelPlan
from lttune.core.problem import Problem
from lttune.errors import CacheWarning, MismatchError

# Far from its M, a row says nothing: a plan for 64 tokens can be many times too slow at 4096, and
# the other way round. Up to a few tokens, all M are alike.
MAX_M_FACTOR, FEW_TOKENS = 2, 8

_warned: WeakKeyDictionary[Cache, set[str]] = WeakKeyDictionary()


def nearest_machine(layer: Sequence[Entry], here: Origin) -> list[Entry]:
    """Of a layer's rows, those of the machine most like this one."""

    def kinship(origin: Origin) -> tuple[bool, bool, bool, str, str]:
        same_gpu, same_version = origin.gpu == here.gpu, origin.cublaslt == here.cublaslt
        return same_gpu, not origin.gpu, same_version, origin.cublaslt, origin.gpu

    nearest = max(kinship(entry.origin) for entry in layer)
    return [entry for entry in layer if kinship(entry.origin) == nearest]


def reaches_down_to(row: Entry, m: int) -> bool:
    return row.m <= max(MAX_M_FACTOR * m, FEW_TOKENS)


@lru_cache(maxsize=1024)
def _sweeps(cache: Cache, layer: Problem, here: Origin, exact: bool) -> list[list[Entry]]:
    """The layer's rows, whatever its M, on the machine most like this one."""
    rows = cache._layer(layer.op, layer.dtype, layer.k, layer.n)
    if exact:
        rows = [row for row in rows if row.problem[1:] == layer[1:]]
    return sweeps(nearest_machine(rows, here), layer.out_dtype, layer.variant) if rows else []


def _nearest_row(found: list[list[Entry]], m: int) -> Entry | None:
    """From the most fitting sweep that comes near `m`, so that a stray row hides no other."""
    for sweep in found:
        at = bisect_left(sweep, m, key=attrgetter("m"))
        for row in reversed(sweep[max(0, at - 1) : at + 1]):
            if m <= MAX_M_FACTOR * row.m and reaches_down_to(row, m):
                return row
    return at_or_above(found[0], m) if found else None


def select(cache: Cache, problem: Problem, here: Origin, exact: bool = False) -> Entry | None:
    """The closest row for this machine, under the cache's `on_mismatch` rule.

    With `exact`, only its M may differ from the problem's.
    """
    entry = _nearest_row(_sweeps(cache, Problem(0, *problem[1:]), here, exact), problem.m)
    if entry is None or belongs(entry, here):
        return entry

    mismatch = f"the cache was tuned on {entry.origin.machine}, but this is {here.machine}"
    if cache.on_mismatch == "error":
        raise MismatchError(f"{mismatch}; run `lttune tune` here")
    use = cache.on_mismatch == "use"
    if mismatch not in (seen := _warned.setdefault(cache, set())):
        seen.add(mismatch)
        outcome = "its rows are tried all the same" if use else "default plans run in their place"
        warnings.warn(f"{mismatch}; {outcome}. Run `lttune tune` here", CacheWarning, stacklevel=2)
    return entry if use else None


def belongs(entry: Entry, here: Origin) -> bool:
    """Paddle's rows name no machine, and our kernels do not depend on cuBLASLt."""
    if not entry.origin.gpu:
        return True
    same_version = isinstance(entry.plan, KernelPlan) or entry.origin.cublaslt == here.cublaslt
    return entry.origin.gpu == here.gpu and same_version
