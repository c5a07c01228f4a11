"""Rows of another release, whose kernel or tile this one lacks."""

from lttune.cache.entry import Entry
from lttune.ops import OPERATIONS


def plan_is_gone(entry: Entry) -> bool:
    """Needs no GPU. A user's kernel, or an operation that we do not know, is not ours to judge."""
    operation = OPERATIONS.get((entry.problem.op, entry.problem.dtype))
    return operation is not None and not operation.has_plan(entry.problem.dtype, entry.plan)
