"""Rows of another release, whose kernel or tile this one lacks."""

from lttune.cache.entry import Entry
from lttune.core.plan import KernelPlan
from lttune.kernels import fused, gather_tiles
from lttune.ops import OPERATIONS


def plan_is_gone(entry: Entry) -> bool:
    """Needs no GPU. A user's kernel, or an operation that we do not know, is not ours to judge."""
    problem, plan = entry.problem, entry.plan
    if (operation := OPERATIONS.get((problem.op, problem.dtype))) is None:
        return False
    if not operation.axis_names(plan):
        return True
    # An operation names a family's axes, but only the family knows the values on them.
    if isinstance(plan, KernelPlan) and plan.kernel in fused.FAMILIES:
        return not fused.exists(plan)
    return plan.family == gather_tiles.KERNEL and not gather_tiles.tile_of(problem.dtype, plan)
