"""The row that a running program gets: one tuned on its own GPU and cuBLASLt version."""

import warnings
from collections.abc import Sequence
from weakref import WeakKeyDictionary

from lttune.cache.entry import Entry, Origin
from lttune.cache.lookup import Cache, closest
from lttune.core.plan import KernelPlan
from lttune.core.problem import Problem
from lttune.errors import CacheWarning, MismatchError

_warned: WeakKeyDictionary[Cache, set[str]] = WeakKeyDictionary()


def nearest_machine(layer: Sequence[Entry], here: Origin) -> list[Entry]:
    """Of a layer's rows, those of the machine most like this one."""

    def kinship(origin: Origin) -> tuple[bool, bool, bool, str, str]:
        same_gpu, same_version = origin.gpu == here.gpu, origin.cublaslt == here.cublaslt
        return same_gpu, not origin.gpu, same_version, origin.cublaslt, origin.gpu

    nearest = max(kinship(entry.origin) for entry in layer)
    return [entry for entry in layer if kinship(entry.origin) == nearest]


def select(cache: Cache, problem: Problem, here: Origin, exact: bool = False) -> Entry | None:
    """The closest row for this machine, under the cache's `on_mismatch` rule.

    With `exact`, only its M may differ from the problem's.
    """
    layer = cache._layer(problem.op, problem.dtype, problem.k, problem.n)
    if exact:
        layer = [entry for entry in layer if entry.problem._replace(m=problem.m) == problem]
    if not layer:
        return None
    entry = closest(nearest_machine(layer, here), problem.m, problem.out_dtype, problem.variant)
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
