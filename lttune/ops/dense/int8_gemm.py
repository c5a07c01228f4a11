"""What the two int8 GEMM operations have in common."""

from abc import abstractmethod
from collections.abc import Sequence

from lttune.cache.entry import Entry, Role
from lttune.core.call import Call
from lttune.core.plan import Fit, KernelPlan, LtPlan, Plan
from lttune.core.problem import Problem
from lttune.core.scheme import ROW_BYTES
from lttune.cuda.driver import FIRST_ARCH_WITH_FUSED_KERNELS
from lttune.cuda.functions import FIRST_ARCH_WITH_CLUSTERS
from lttune.cuda.machine import Machine
from lttune.kernels import fused
from lttune.kernels.binding import Bound
from lttune.ops.dense.dense_gemm import DenseGemm

# constant_weights changes which tiles lead: a narrow winner without it can lose a fifth with it.
_GAIN_THAT_CARRIES_OVER = 1.05


class Int8Gemm(DenseGemm):
    """Our kernels serve both alike; they differ in what they do with a cuBLASLt algorithm."""

    dtypes = ("int8",)
    # The operations whose rows can run this one, the most fitting first.
    served_by: tuple[str, ...]

    def problems(self, call: Call) -> Sequence[Problem]:
        return [call.problem(op) for op in self.served_by]

    @abstractmethod
    def _prefers_fused(self, machine: Machine, call: Call) -> bool:
        """Whether the default is one of our kernels even where cuBLASLt has an algorithm."""

    @abstractmethod
    def _lt_picks(self, machine: Machine, call: Call) -> Sequence[Plan]: ...

    @abstractmethod
    def _fit_lt(self, machine: Machine, call: Call, plan: LtPlan) -> Fit | None: ...

    @abstractmethod
    def _bind_lt(self, machine: Machine, call: Call, plan: LtPlan) -> Bound: ...

    def fit(self, machine: Machine, call: Call, plan: Plan) -> Fit | None:
        if isinstance(plan, LtPlan):
            return self._fit_lt(machine, call, plan)
        return Fit() if fused.fits(machine.gpu, call, plan) else None

    def _outruns_cublaslt(self, machine: Machine, call: Call) -> bool:
        """Its algorithms for rows that are not aligned are many times slower, if it has any."""
        is_ragged = call.k % ROW_BYTES or not call.inputs_are_aligned
        return machine.gpu.arch >= FIRST_ARCH_WITH_FUSED_KERNELS and bool(is_ragged)

    def default(self, machine: Machine, call: Call) -> Plan:
        picks = [] if self._prefers_fused(machine, call) else self._lt_picks(machine, call)
        return (picks or fused.hints(machine.gpu, call))[0]

    def doubt(self, machine: Machine, call: Call, row: Entry) -> str | None:
        if row.problem.op != self.name and self._prefers_fused(machine, call):
            return f"the cache has only {row.problem.op} rows, which never raced a fused kernel"
        is_other_variant = row.problem.variant != str(call.variant)
        is_fused = isinstance(row.plan, KernelPlan)
        if is_fused and row.plan != (default := self.default(machine, call)):
            if is_other_variant and not call.constant_weights:
                return "the row was tuned with constant_weights, where other tiles win"
            if is_other_variant and row.speedup and row.speedup < _GAIN_THAT_CARRIES_OVER:
                return "the row lacks constant_weights, and its gain is too small to carry over"
            if row.speedup and default != self.default(machine, call._replace(m=row.m)):
                return f"the plan tuned at M={row.m} never raced this M's default ({row.plan})"
        if isinstance(row.plan, LtPlan) and self._outruns_cublaslt(machine, call):
            return "cuBLASLt is slow on rows that are not aligned"
        if row.role is Role.PADDLE and machine.gpu.arch >= FIRST_ARCH_WITH_CLUSTERS:
            return "Paddle's rows have no cluster shape, and often lose on this GPU"
        return None

    def stand_ins(self, machine: Machine, call: Call) -> Sequence[Plan]:
        return *fused.hints(machine.gpu, call), fused.general(machine.gpu)

    def bind(self, machine: Machine, call: Call, plan: Plan) -> Bound:
        if isinstance(plan, LtPlan):
            return self._bind_lt(machine, call, plan)
        return fused.bind(machine.gpu, call, plan)
