"""The one policy that chooses a call's plan. It touches no GPU."""

import logging
from dataclasses import dataclass, field
from typing import TypeVar

from lttune.cache.entry import Entry, Origin, Source
from lttune.cache.lookup import Cache
from lttune.cache.selection import MAX_M_FACTOR, reaches_down_to, select
from lttune.core.plan import Plan
from lttune.core.problem import Problem
from lttune.cuda.machine import Machine
from lttune.errors import TuningError
from lttune.ops.operation import Runnable

# Estimates that are closer than this factor decide nothing.
_ESTIMATE_SLACK = 1.1

_Call = TypeVar("_Call")
_log = logging.getLogger("lttune")


@dataclass(frozen=True)
class Choice:
    _problem: Problem = field(repr=False)
    plan: Plan
    cached: bool
    reason: str

    def __str__(self) -> str:
        return f"{self._problem} runs {self.plan}, {self.reason}"


def choose(operation: Runnable[_Call], call: _Call, rows: Cache | None, machine: Machine) -> Choice:
    """The nearest row of this machine, if nothing speaks against it, else the default."""
    problems = operation.problems(call)
    asked, exact = problems[0], operation.needs_exact_row
    miss: str | None = "no cache is in use"
    if rows is not None:
        here = Origin(Source.MEASURED, machine.gpu.name, machine.cublaslt)
        found = (select(rows, problem, here, exact) for problem in problems)
        if (row := next(filter(None, found), None)) is None:
            key = "K, N, output dtype and variant" if exact else "K and N"
            miss = f"the cache has no row for this {key} on this machine"
        elif not (miss := _objection(operation, call, asked, row, machine)):
            tuned = f"tuned at M={row.m} for {row.problem.op}"
            # A row that kept its own M's default is no reason to leave this M's.
            kept_default = row.speedup == 1 and row.m != asked.m
            if kept_default and (default := operation.default(machine, call)):
                return Choice(asked, default, True, f"{tuned}, where the default won")
            return Choice(asked, row.plan, True, tuned)
    if (default := operation.default(machine, call)) is None:
        raise TuningError(f"{asked} must be tuned first: {miss}")
    return Choice(asked, default, False, f"the default, as {miss}")


def _objection(
    operation: Runnable[_Call], call: _Call, asked: Problem, row: Entry, machine: Machine
) -> str | None:
    if asked.m > MAX_M_FACTOR * row.m:
        return f"the cache is tuned only up to M={row.m}"
    if not reaches_down_to(row, asked.m) and operation.default(machine, call):
        return f"the cache has no row near this M; the next is M={row.m}"
    if not operation.fit(machine, call, row.plan):
        return f"the cached plan does not fit this call ({row.plan})"
    # A tile that filled its waves at the row's M may now waste more than it gained there, even
    # where both M have one default.
    now, then = (operation.estimate(machine, p, row.plan) for p in (asked, row.problem))
    if now and then and row.speedup and now / asked.m > _ESTIMATE_SLACK * then / row.m:
        default = operation.default(machine, call)
        is_kin = default is not None and default.family == row.plan.family
        rival = operation.estimate(machine, asked, default) if default and is_kin else None
        if rival and now > _ESTIMATE_SLACK * row.speedup * rival:
            return f"the plan tuned at M={row.m} would leave SMs idle at this M ({row.plan})"
    return operation.doubt(machine, call, row)


def log_choice(choice: Choice, rows: Cache | None) -> None:
    is_miss = rows is not None and not choice.cached
    _log.log(logging.INFO if is_miss else logging.DEBUG, "%s", choice)
