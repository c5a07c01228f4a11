"""What the two int8 GEMM operations have in common."""

from abc import abstractmethod
from collections.abc import Sequence

from lttune.core.plan import LtPlan, Plan
from lttune.core.problem import CONSTANT_WEIGHTS, Problem
from lttune.cuda.driver import Gpu
from lttune.cuda.lt.matmul import Fit
from lttune.kernels import fused
from lttune.kernels.call import Bound, Call
from lttune.ops.dense import lt_plans
from lttune.ops.operation import Runnable


class Int8Gemm(Runnable[Call]):
    """Our kernels serve both alike; they differ in what they do with a cuBLASLt algorithm."""

    name: str
    dtypes = ("int8",)
    needs_exact_row = False
    # The operations whose rows can run this one, the most fitting first.
    served_by: tuple[str, ...]

    def tuned_call(self, problem: Problem) -> Call:
        return Call.dense(problem)

    def problems(self, call: Call) -> Sequence[Problem]:
        g, variant = call.geometry, CONSTANT_WEIGHTS if call.constant_weights else ""
        return [
            Problem(g.m, g.k, g.n, op, "int8", call.out_dtype, variant) for op in self.served_by
        ]

    @abstractmethod
    def default(self, gpu: Gpu, call: Call) -> Plan:
        """The plan that runs when none was tuned."""

    @abstractmethod
    def _bind_lt(self, gpu: Gpu, call: Call, plan: LtPlan) -> Bound | None: ...

    @abstractmethod
    def _fit_lt(self, gpu: Gpu, call: Call, plan: LtPlan) -> Fit | None: ...

    def bind(self, gpu: Gpu, call: Call, plan: Plan) -> Bound | None:
        if isinstance(plan, LtPlan):
            return self._bind_lt(gpu, call, plan)
        return fused.bind(gpu, call, plan)

    def fit(self, gpu: Gpu, problem: Problem, plan: Plan) -> Fit | None:
        if isinstance(plan, LtPlan):
            return self._fit_lt(gpu, Call.dense(problem), plan)
        return Fit() if fused.fits(gpu, Call.dense(problem), plan) else None

    def axis_names(self, plan: Plan) -> Sequence[tuple[str, ...]]:
        if isinstance(plan, LtPlan):
            return lt_plans.AXIS_NAMES
        kernel = fused.KERNELS.get(plan.kernel)
        return [axis.names for axis in kernel.axes] if kernel else []
