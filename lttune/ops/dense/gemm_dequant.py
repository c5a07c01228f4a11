"""int8 x int8, scaled to a float dtype: our fused kernels, or cuBLASLt and a second kernel."""

from collections.abc import Mapping, Sequence

from lttune.cache.entry import Entry, Settings
from lttune.core.plan import KernelPlan, LtPlan, Plan
from lttune.core.problem import Problem, Shape
from lttune.cuda import nvrtc
from lttune.cuda.checking.workbench import Workbench
from lttune.cuda.driver import Gpu
from lttune.cuda.lt.matmul import Fit
from lttune.kernels import fused
from lttune.kernels.call import Bound, Call
from lttune.kernels.space import Space
from lttune.ops.dense import lt_plans, unfused
from lttune.ops.dense.int8_gemm import Int8Gemm
from lttune.ops.dense.rig import Int8Rig
from lttune.ops.operation import Goal


class GemmDequant(Int8Gemm):
    name = "gemm_dequant"
    served_by = ("gemm_dequant", "gemm")

    def problem(self, shape: Shape, out_dtype: str, variant: str) -> Problem | None:
        if shape.variant:
            return None
        return Problem(shape.m, shape.k, shape.n, self.name, shape.dtype, out_dtype, variant)

    def goals(self, problems: Sequence[Problem]) -> Mapping[Problem, Sequence[Goal]]:
        return dict.fromkeys(problems, (Goal(),))

    def default(self, gpu: Gpu, call: Call) -> Plan:
        return fused.hints(gpu, call)[0]

    def suits(self, gpu: Gpu, call: Call, row: Entry) -> bool:
        if row.speedup is None or not isinstance(row.plan, KernelPlan):
            return True
        return not fused.leaves_sms_idle(gpu, call, row.plan, row.m, row.speedup)

    def _bind_lt(self, gpu: Gpu, call: Call, plan: LtPlan) -> Bound | None:
        return unfused.bind(gpu, call, plan)

    def _fit_lt(self, gpu: Gpu, call: Call, plan: LtPlan) -> Fit | None:
        fits = [lt_plans.fit(gpu, part, plan) for part in unfused.slice_calls(call).values()]
        return max(filter(None, fits), key=lambda fit: fit.workspace_bytes) if all(fits) else None

    def space(self, gpu: Gpu, problem: Problem, workspace_bytes: int) -> Space:
        """cuBLASLt's grids are left out: its winner for this shape comes over from `gemm`."""
        call = Call.dense(problem)

        def check(plan: Plan) -> Fit | None:
            if isinstance(plan, KernelPlan):
                return (
                    Fit()
                    if fused.fits(gpu, call, plan) and fused.is_useful(gpu, call, plan)
                    else None
                )
            needs = self._fit_lt(gpu, call, plan)
            return needs if needs and needs.workspace_bytes <= workspace_bytes else None

        first_slice = next(iter(unfused.slice_calls(call).values()))
        hints: list[Plan] = [
            *fused.hints(gpu, call),
            *lt_plans.heuristic(gpu, first_slice, workspace_bytes, 2),
        ]
        space = Space(hints, [kernel.family for kernel in fused.KERNELS.values()], check)
        # Compiling all of them at once uses every core; compiling as the search asks would not.
        starts = (plan for family in space.families for plan in space.starts(family))
        builds = [fused.build(call, plan) for plan in starts if isinstance(plan, KernelPlan)]
        nvrtc.compile_all([*builds, call.build("gemm/dequant")], gpu.arch)
        return space

    def rig(self, bench: Workbench, problem: Problem, settings: Settings) -> Int8Rig:
        scratch_bytes = unfused.sums_bytes(Call.dense(problem)) + settings.workspace_limit_bytes
        return Int8Rig(bench, problem, settings, self, scratch_bytes)
