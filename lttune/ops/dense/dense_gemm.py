"""What all dense operations have in common: a plan is cuBLASLt's, or one of kernels/fused.py."""

from collections.abc import Sequence
from functools import partial

from lttune.core.call import Call
from lttune.core.plan import Fit, KernelPlan, LtPlan, Plan
from lttune.core.problem import Problem
from lttune.core.space import Space
from lttune.cuda.driver import Gpu
from lttune.cuda.machine import Machine
from lttune.cuda.nvrtc import Build
from lttune.kernels import fused
from lttune.ops.dense import lt_plans
from lttune.ops.operation import Operation

FUSED_FAMILIES = [each.family for each in fused.FAMILIES.values()]


def check_fused(gpu: Gpu, call: Call, plan: Plan) -> Fit | None:
    return Fit() if isinstance(plan, KernelPlan) and fused.could_win(gpu, call, plan) else None


def fused_starts(gpu: Gpu, call: Call) -> list[Plan]:
    """A plan for every tile that could win."""
    space = Space((), FUSED_FAMILIES, partial(check_fused, gpu, call))
    return [plan for family in FUSED_FAMILIES for plan in space.starts(family)]


def fused_builds(gpu: Gpu, call: Call) -> list[Build]:
    return [build for plan in fused_starts(gpu, call) for build in fused.builds(call, plan)]


class DenseGemm(Operation[Call]):
    def tuned_call(self, problem: Problem) -> Call:
        return Call.dense(problem)

    def estimate(self, machine: Machine, problem: Problem, plan: Plan) -> float | None:
        if isinstance(plan, LtPlan):
            return None
        return fused.estimate(machine.gpu, self.tuned_call(problem), plan)

    def builds(self, call: Call, plan: Plan) -> Sequence[Build]:
        return () if isinstance(plan, LtPlan) else fused.builds(call, plan)

    def axis_names(self, plan: Plan) -> Sequence[tuple[str, ...]]:
        if isinstance(plan, LtPlan):
            return lt_plans.AXIS_NAMES
        family = fused.FAMILIES.get(plan.kernel)
        return [axis.names for axis in family.axes] if family else []

    def has_plan(self, dtype: str, plan: Plan) -> bool:
        return isinstance(plan, LtPlan) or fused.exists(plan)
