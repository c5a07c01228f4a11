"""Gather, GEMM and scatter. M counts the pairs of an input and an output row, in all groups."""

import math
from collections.abc import Mapping, Sequence

from lttune.cache.entry import Settings
from lttune.core.call import Call
from lttune.core.dtypes import GATHER_DTYPES
from lttune.core.grouped_call import Choices, GroupedCall, Schedule
from lttune.core.plan import Fit, Plan
from lttune.core.problem import Problem, Shape
from lttune.core.space import Space
from lttune.core.variant import Variant
from lttune.cuda import compiling
from lttune.cuda.checking.workbench import Workbench
from lttune.cuda.driver import FIRST_ARCH_WITH_FUSED_KERNELS, Gpu
from lttune.cuda.machine import Machine
from lttune.cuda.nvrtc import Build
from lttune.errors import ArgumentError, TuningError
from lttune.kernels import grouped
from lttune.kernels.binding import Bound
from lttune.kernels.grouped.gather import GENERAL_INT8
from lttune.ops.gather.arguments import gather_call
from lttune.ops.gather.rig import GatherRig, groups_per_row
from lttune.ops.operation import Goal, Operation

_USUAL_TOP_K = 8
# Tiles are timed on a made-up rulebook, and a real one moves them against each other by this much.
_RULEBOOK_GOAL = Goal(min_gain=0.1)


def _check_arch(machine: Machine) -> None:
    if machine.gpu.arch < FIRST_ARCH_WITH_FUSED_KERNELS:
        needed = f"sm_{FIRST_ARCH_WITH_FUSED_KERNELS} or later"
        raise TuningError(f"gather_gemm_scatter needs {needed}, not sm_{machine.gpu.arch}")


class GatherGemmScatter(Operation[GroupedCall]):
    name = "gather_gemm_scatter"
    dtypes = GATHER_DTYPES
    call = staticmethod(gather_call)

    def problem(self, shape: Shape, out_dtype: str, variant: str) -> Problem | None:
        if not Variant.of(shape.variant).group_count:
            return None
        out_dtype = shape.out_dtype or out_dtype if shape.dtype == "int8" else shape.dtype
        return Problem(shape.m, shape.k, shape.n, self.name, shape.dtype, out_dtype, shape.variant)

    def goals(self, problems: Sequence[Problem]) -> Mapping[Problem, Sequence[Goal]]:
        return {p: (Goal() if Variant.of(p.variant).experts else _RULEBOOK_GOAL,) for p in problems}

    def axis_names(self, plan: Plan) -> Sequence[tuple[str, ...]]:
        family = grouped.FAMILIES.get(plan.family)
        return [family.names] if family else []

    def has_plan(self, dtype: str, plan: Plan) -> bool:
        return grouped.exists(dtype, plan)

    def space(self, machine: Machine, problem: Problem, workspace_bytes: int) -> Space:
        """So few plans suit a shape that all of them are screened."""
        _check_arch(machine)
        compiling.compile_all(machine.gpu, self.search_builds(machine.gpu, problem))
        plans = grouped.hints(machine.gpu, self.tuned_call(problem))
        return Space(plans, [], lambda plan: Fit() if plan in plans else None)

    def search_builds(self, gpu: Gpu, problem: Problem) -> Sequence[Build]:
        call = self.tuned_call(problem)
        plans = grouped.hints(gpu, call) if gpu.arch >= FIRST_ARCH_WITH_FUSED_KERNELS else []
        return [build for plan in plans for build in grouped.builds(call, plan)]

    def fit(self, machine: Machine, call: GroupedCall, plan: Plan) -> Fit | None:
        _check_arch(machine)
        return Fit() if grouped.fits(machine.gpu, call, plan) else None

    def rig(self, bench: Workbench, problem: Problem, settings: Settings) -> GatherRig:
        return GatherRig(bench, problem, settings, self.tuned_call(problem))

    def tuned_call(self, problem: Problem) -> GroupedCall:
        """A rulebook's schedule is left for the rig to make."""
        m, k, n = problem.m, problem.k, problem.n
        if not (variant := Variant.of(problem.variant)).group_count:
            raise ArgumentError(f"{self.name} needs groups or experts")
        rules: Schedule | Choices
        if variant.experts:
            top_k = math.gcd(m, _USUAL_TOP_K)
            in_rows, out_rows, rules = (
                m // top_k,
                m,
                Choices(m, top_k, top_k, 1, 4, variant.experts),
            )
        else:
            in_rows = out_rows = math.ceil(m / groups_per_row(variant.groups))
            rules = Schedule()
        first = Call.dense(problem._replace(m=in_rows))
        if problem.dtype == "int8":
            w_scale, x_scale = first.terms
            first = first._replace(terms=(w_scale._replace(group_stride=n), x_scale))
        else:
            first = first._replace(w_stride=n)
        return GroupedCall(first, variant.group_count, m, out_rows, k * n, rules)

    def problems(self, call: GroupedCall) -> Sequence[Problem]:
        return [call.first.problem(self.name)._replace(m=call.pairs, variant=str(call.variant))]

    def default(self, machine: Machine, call: GroupedCall) -> Plan:
        _check_arch(machine)
        return grouped.hints(machine.gpu, call)[0]

    def stand_ins(self, machine: Machine, call: GroupedCall) -> Sequence[Plan]:
        return (*grouped.hints(machine.gpu, call), GENERAL_INT8) if call.dtype == "int8" else ()

    def builds(self, call: GroupedCall, plan: Plan) -> Sequence[Build]:
        return grouped.builds(call, plan)

    def bind(self, machine: Machine, call: GroupedCall, plan: Plan) -> Bound:
        return grouped.bind(machine.gpu, call, plan)
