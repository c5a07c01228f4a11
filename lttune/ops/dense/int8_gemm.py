"""What the two int8 GEMM operations have in common."""

from abc import abstractmethod
from collections.abc import Sequence

from lttune.core.call import Call
from lttune.core.plan import Fit, LtPlan, Plan
from lttune.core.problem import Problem
from lttune.cuda.machine import Machine
from lttune.kernels import fused
from lttune.kernels.binding import Bound
from lttune.ops.dense import lt_plans
from lttune.ops.operation import Operation


class Int8Gemm(Operation[Call]):
    """Our kernels serve both alike; they differ in what they do with a cuBLASLt algorithm."""

    dtypes = ("int8",)
    # The operations whose rows can run this one, the most fitting first.
    served_by: tuple[str, ...]

    def tuned_call(self, problem: Problem) -> Call:
        return Call.dense(problem)

    def problems(self, call: Call) -> Sequence[Problem]:
        return [call.problem(op) for op in self.served_by]

    @abstractmethod
    def _fit_lt(self, machine: Machine, call: Call, plan: LtPlan) -> Fit | None: ...

    @abstractmethod
    def _bind_lt(self, machine: Machine, call: Call, plan: LtPlan) -> Bound: ...

    def fit(self, machine: Machine, call: Call, plan: Plan) -> Fit | None:
        if isinstance(plan, LtPlan):
            return self._fit_lt(machine, call, plan)
        return Fit() if fused.fits(machine.gpu, call, plan) else None

    def estimate(self, machine: Machine, problem: Problem, plan: Plan) -> float | None:
        if isinstance(plan, LtPlan):
            return None
        return fused.estimate(machine.gpu, Call.dense(problem), plan)

    def bind(self, machine: Machine, call: Call, plan: Plan) -> Bound:
        if isinstance(plan, LtPlan):
            return self._bind_lt(machine, call, plan)
        return fused.bind(machine.gpu, call, plan)

    def axis_names(self, plan: Plan) -> Sequence[tuple[str, ...]]:
        if isinstance(plan, LtPlan):
            return lt_plans.AXIS_NAMES
        family = fused.FAMILIES.get(plan.kernel)
        return [axis.names for axis in family.axes] if family else []
