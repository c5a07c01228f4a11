"""A call with its plan bound, which never waits for a compiler once its layer has run.

Every int8 plan gives the same bits. So while the chosen plan compiles in the background, one that
is already loaded stands in for it. To be sure of one, a layer's first call also loads a general
plan that fits any M.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache
from typing import Any, NamedTuple

from lttune.core.plan import Plan
from lttune.core.untracked import Untracked
from lttune.cuda import compiling, driver
from lttune.cuda.driver import Gpu
from lttune.cuda.machine import Machine, machine_of
from lttune.cuda.nvrtc import Build
from lttune.kernels.binding import Bound
from lttune.ops.operation import Runnable
from lttune.runtime.caches import CacheInUse, rows_of
from lttune.runtime.choice import choose, log_choice
from lttune.runtime.recording import current_recorder

_NOTHING = Bound(lambda *_: None)
_is_waiting = ContextVar("is_waiting", default=False)


@contextmanager
def waiting() -> Iterator[None]:
    """Within this, a call waits for its chosen plan."""
    token = _is_waiting.set(True)
    try:
        yield
    finally:
        _is_waiting.reset(token)


@lru_cache(maxsize=1024)
def _plans_that_ran(gpu: Gpu, k: int, n: int, *general: Build) -> set[Plan]:
    """A layer's own set. Calls whose general plan is built differently count as two layers."""
    return set()


class _Awaited(NamedTuple):
    operation: Runnable[Any]
    call: Any
    plan: Plan
    builds: Sequence[Build]
    ran: set[Plan]


class Ready(Untracked):
    """Before each launch of `bound`, call `catch_up` if `awaited` is set, and `tally` after it."""

    gpu: Gpu
    bound: Bound
    awaited: _Awaited | None = None
    tally: Callable[[], None] | None = None

    @classmethod
    def of(cls, gpu: Gpu, operation: Runnable[Any], call: Any, in_use: CacheInUse) -> "Ready":
        ready = cls(gpu, _NOTHING)
        if all(call.out_shape):
            ready._bind(operation, call, in_use)
        return ready

    def _bind(self, operation: Runnable[Any], call: Any, in_use: CacheInUse) -> None:
        gpu = self.gpu
        machine, rows = machine_of(gpu), rows_of(in_use)
        with gpu.preparing():
            choice = choose(operation, call, rows, machine)
            problem, plan = choice._problem, choice.plan
            ran: set[Plan] = set()
            if stand_ins := operation.stand_ins(machine, call):
                general = operation.builds(call, stand_ins[-1])
                if plan not in (ran := _plans_that_ran(gpu, problem.k, problem.n, *general)):
                    best = _Awaited(operation, call, plan, operation.builds(call, plan), ran)
                    plan = self._plan_for_now(machine, best, stand_ins)
            self.bound = operation.bind(machine, call, plan)
            ran.add(plan)
        log_choice(choice, rows)
        if problem.operations and (recorder := current_recorder()):
            self.tally = recorder.counter(problem, choice.cached)

    def _plan_for_now(self, machine: Machine, best: _Awaited, stand_ins: Sequence[Plan]) -> Plan:
        (operation, call, plan, builds, ran), general = best, stand_ins[-1]
        if not ran:
            compiling.compile_all(self.gpu, [*builds, *operation.builds(call, general)])
            operation.bind(machine, call, general)
            ran.add(general)
        if _is_waiting.get() or self._are_ready(builds):
            return plan
        compiling.start(self.gpu, builds)
        self.awaited = best
        return next(filter(ran.__contains__, stand_ins)) if len(ran) > 1 else general

    def _are_ready(self, builds: Sequence[Build]) -> bool:
        return all(compiling.is_ready(self.gpu, build) for build in builds)

    def catch_up(self, stream: int) -> None:
        """Let the chosen plan take over if it is compiled. A graph would keep a stand-in."""
        if (awaited := self.awaited) is None:
            return  # Another thread was first.
        operation, call, plan, builds, ran = awaited
        must_wait = _is_waiting.get() or driver.is_capturing(stream)
        if must_wait or self._are_ready(builds):
            with self.gpu.preparing():
                self.bound = operation.bind(machine_of(self.gpu), call, plan)
            ran.add(plan)
            self.awaited = None
