"""int8 x int8 -> int32, on cuBLASLt. Our kernels step in where it has no algorithm."""

from collections.abc import Mapping, Sequence
from functools import partial

from lttune.cache import buckets, paddle
from lttune.cache.entry import DEFAULT_WORKSPACE_BYTES, Role, Settings
from lttune.core.call import Call
from lttune.core.plan import Fit, LtPlan, Plan
from lttune.core.problem import Problem, Shape
from lttune.core.space import Space
from lttune.cuda.checking.workbench import Workbench
from lttune.cuda.machine import Machine
from lttune.kernels import fused, realign
from lttune.kernels.binding import Bound
from lttune.ops.dense import lt_plans
from lttune.ops.dense.arguments import gemm_call
from lttune.ops.dense.int8_gemm import Int8Gemm
from lttune.ops.dense.rig import Int8Rig
from lttune.ops.operation import Budget, Goal

_BUDGET = Budget(launches=130, least_ms=9, most_ms=110, least_plans=5)
_BEST = Goal(budget=_BUDGET)


def _probes(reach: buckets.Reach) -> list[Problem]:
    return [Problem(shape.m, shape.k, shape.n) for shape in reach.probes()]


def _paddle_goal(reach: buckets.Reach) -> Goal:
    return Goal(
        Role.PADDLE,
        can_express=paddle.can_express,
        probes=partial(_probes, reach),
        probe_workspace_bytes=buckets.WORKSPACE_BYTES,
        checked_for=str(reach),
        is_met_by=reach.is_within,
        budget=_BUDGET._replace(least_plans=3),
    )


class Gemm(Int8Gemm):
    name = "gemm"
    served_by = ("gemm",)
    call = staticmethod(gemm_call)

    def problem(self, shape: Shape, out_dtype: str, variant: str) -> Problem | None:
        return None if shape.variant else Problem(shape.m, shape.k, shape.n, self.name)

    def goals(self, problems: Sequence[Problem]) -> Mapping[Problem, Sequence[Goal]]:
        reaches = buckets.reaches(problem.shape for problem in problems)
        return {problem: (_BEST, _paddle_goal(reaches[problem.shape])) for problem in problems}

    def _prefers_fused(self, machine: Machine, call: Call) -> bool:
        return self._outruns_cublaslt(machine, call)

    def _lt_picks(self, machine: Machine, call: Call) -> Sequence[Plan]:
        return lt_plans.heuristic(machine, call, DEFAULT_WORKSPACE_BYTES, 1)

    def stand_ins(self, machine: Machine, call: Call) -> Sequence[Plan]:
        """cuBLASLt's own plans need no compiler."""
        return super().stand_ins(machine, call) if self._prefers_fused(machine, call) else ()

    def _bind_lt(self, machine: Machine, call: Call, plan: LtPlan) -> Bound:
        return lt_plans.bind(machine, call, plan)

    def _fit_lt(self, machine: Machine, call: Call, plan: LtPlan) -> Fit | None:
        return lt_plans.fit(machine, call, plan)

    def space(self, machine: Machine, problem: Problem, workspace_bytes: int) -> Space:
        call = Call.dense(problem)
        picks = lt_plans.heuristic(machine, call, workspace_bytes, lt_plans.HEURISTIC_PICKS)
        hints: Sequence[Plan] = picks or fused.hints(machine.gpu, call)
        check = lt_plans.checker(machine, call, workspace_bytes, hints)
        return Space(hints, lt_plans.families(machine), check)

    def rig(self, bench: Workbench, problem: Problem, settings: Settings) -> Int8Rig:
        copies_bytes = realign.scratch_bytes(Call.dense(problem))
        return Int8Rig(
            bench, problem, settings, self, copies_bytes + settings.workspace_limit_bytes
        )
