"""int8 x int8, scaled to a float dtype: our fused kernels, or cuBLASLt and a second kernel."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from lttune.cache.entry import DEFAULT_WORKSPACE_BYTES, Settings
from lttune.core.call import Call
from lttune.core.plan import Fit, KernelPlan, LtPlan, Plan
from lttune.core.problem import Problem, Shape
from lttune.core.scheme import padded_length
from lttune.core.space import Space
from lttune.core.variant import Variant
from lttune.cuda import compiling
from lttune.cuda.checking.workbench import Workbench
from lttune.cuda.driver import FIRST_ARCH_WITH_FUSED_KERNELS, Gpu
from lttune.cuda.machine import Machine
from lttune.cuda.nvrtc import Build
from lttune.kernels import fused
from lttune.kernels.binding import Bound
from lttune.ops.dense import lt_plans, unfused
from lttune.ops.dense.arguments import dequant_call
from lttune.ops.dense.dense_gemm import FUSED_FAMILIES, check_fused, fused_builds
from lttune.ops.dense.int8_gemm import Int8Gemm
from lttune.ops.dense.rig import Int8Rig
from lttune.ops.operation import Budget, Goal

# Our kernels' default is a close guess, so most searches end where they began.
_ALONE = Goal(budget=Budget(ms=14, launches=60, least_ms=3, most_ms=50, least_plans=5))
# With constant weights, a GEMM overlaps its neighbours. It is timed among copies of itself, and a
# smaller lead than this is lost among a model's other layers.
_AMONG_LAYERS = replace(_ALONE, min_gain=0.03)


class GemmDequant(Int8Gemm):
    name = "gemm_dequant"
    served_by = ("gemm_dequant", "gemm")
    call = staticmethod(dequant_call)

    def problem(self, shape: Shape, out_dtype: str, variant: str) -> Problem | None:
        if shape.variant:
            return None
        return Problem(shape.m, shape.k, shape.n, self.name, shape.dtype, out_dtype, variant)

    def goals(self, problems: Sequence[Problem]) -> Mapping[Problem, Sequence[Goal]]:
        return {
            p: (_AMONG_LAYERS if Variant.of(p.variant).constant_weights else _ALONE,)
            for p in problems
        }

    def tuned_call(self, problem: Problem) -> Call:
        """Its rows are padded, as a layer's are."""
        stride = padded_length(problem.k)
        return Call.dense(problem)._replace(x_stride=stride, w_stride=stride)

    def _prefers_fused(self, machine: Machine, call: Call) -> bool:
        return machine.gpu.arch >= FIRST_ARCH_WITH_FUSED_KERNELS

    def _lt_picks(self, machine: Machine, call: Call) -> Sequence[Plan]:
        picks = lt_plans.heuristic(
            machine, unfused.slice_calls(call)[0], DEFAULT_WORKSPACE_BYTES, 2
        )
        return [plan for plan in picks if unfused.fit(machine, call, plan)]

    def builds(self, call: Call, plan: Plan) -> Sequence[Build]:
        return [unfused.build(call)] if isinstance(plan, LtPlan) else super().builds(call, plan)

    def _bind_lt(self, machine: Machine, call: Call, plan: LtPlan) -> Bound:
        return unfused.bind(machine, call, plan)

    def _fit_lt(self, machine: Machine, call: Call, plan: LtPlan) -> Fit | None:
        return unfused.fit(machine, call, plan)

    def space(self, machine: Machine, problem: Problem, workspace_bytes: int) -> Space:
        """cuBLASLt's grids are left out: its winner for this shape comes over from `gemm`."""
        call = self.tuned_call(problem)

        def check(plan: Plan) -> Fit | None:
            if isinstance(plan, KernelPlan):
                return check_fused(machine.gpu, call, plan)
            if self._outruns_cublaslt(machine, call):
                return None
            needs = self._fit_lt(machine, call, plan)
            return needs if needs and needs.workspace_bytes <= workspace_bytes else None

        own, picks = (
            fused.hints(machine.gpu, call),
            list(filter(check, self._lt_picks(machine, call))),
        )
        hints = [*own, *picks] if self._prefers_fused(machine, call) else [*picks, *own]
        # Compiling all of them at once uses every core; compiling as the search asks would not.
        compiling.compile_all(machine.gpu, self.search_builds(machine.gpu, problem))
        return Space(hints, FUSED_FAMILIES, check)

    def search_builds(self, gpu: Gpu, problem: Problem) -> Sequence[Build]:
        call = self.tuned_call(problem)
        return [*fused_builds(gpu, call), unfused.build(call)]

    def rig(self, bench: Workbench, problem: Problem, settings: Settings) -> Int8Rig:
        scratch_bytes = unfused.sums_bytes(Call.dense(problem)) + settings.workspace_limit_bytes
        return Int8Rig(bench, problem, settings, self, scratch_bytes)
