"""Gather, GEMM and scatter. M counts the pairs of an input and an output row, in all groups."""

import math
from collections.abc import Mapping, Sequence

from lttune.cache.entry import Settings
from lttune.core.call import Call
from lttune.core.dtypes import GATHER_DTYPES
from lttune.core.plan import Fit, Plan
from lttune.core.problem import Problem, Shape
from lttune.core.space import Space
from lttune.core.variant import Variant
from lttune.cuda import compiling
from lttune.cuda.checking.workbench import Workbench
from lttune.cuda.driver import FIRST_ARCH_WITH_FUSED_KERNELS
from lttune.cuda.machine import Machine
from lttune.cuda.nvrtc import Build
from lttune.errors import ArgumentError, TuningError
from lttune.kernels import gather_tiles
from lttune.kernels.binding import Bound
from lttune.kernels.gather_tiles import TILE_ROWS, Tile
from lttune.ops.gather import plans as gather_plans
from lttune.ops.gather.arguments import gather_call
from lttune.ops.gather.plans import GatherCall, Routing
from lttune.ops.gather.rig import GatherRig, groups_per_row
from lttune.ops.gather.table import Table
from lttune.ops.operation import Goal, Operation

_USUAL_TOP_K = 8
# Tiles are timed on a made-up rulebook, and a real one moves them against each other by this much.
_RULEBOOK_GOAL = Goal(min_gain=0.1)


def _likely(call: GatherCall) -> list[Tile]:
    return gather_tiles.likely_tiles(
        call.dtype, call.pairs / call.groups, call.first.k, call.first.n
    )


def _check_arch(machine: Machine) -> None:
    if machine.gpu.arch < FIRST_ARCH_WITH_FUSED_KERNELS:
        needed = f"sm_{FIRST_ARCH_WITH_FUSED_KERNELS} or later"
        raise TuningError(f"gather_gemm_scatter needs {needed}, not sm_{machine.gpu.arch}")


class GatherGemmScatter(Operation[GatherCall]):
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
        return [Tile._fields] if plan.family == gather_tiles.KERNEL else []

    def space(self, machine: Machine, problem: Problem, workspace_bytes: int) -> Space:
        """So few tiles suit a shape that all of them are screened."""
        _check_arch(machine)
        call = self.tuned_call(problem)
        builds = [gather_plans.build(call, tile) for tile in _likely(call)]
        compiling.compile_all(machine.gpu, builds)
        plans: list[Plan] = [tile.plan for tile in _likely(call)]
        return Space(plans, [], lambda plan: Fit() if plan in plans else None)

    def fit(self, machine: Machine, call: GatherCall, plan: Plan) -> Fit | None:
        _check_arch(machine)
        return Fit() if gather_tiles.tile_of(call.dtype, plan) else None

    def rig(self, bench: Workbench, problem: Problem, settings: Settings) -> GatherRig:
        return GatherRig(bench, problem, settings, self.tuned_call(problem))

    def tuned_call(self, problem: Problem) -> GatherCall:
        """A rulebook's table is left for the rig to make."""
        m, k, n = problem.m, problem.k, problem.n
        if not (variant := Variant.of(problem.variant)).group_count:
            raise ArgumentError(f"{self.name} needs groups or experts")
        rules: Table | Routing
        if variant.experts:
            top_k = math.gcd(m, _USUAL_TOP_K)
            in_rows, out_rows, rules = m // top_k, m, Routing(top_k, top_k, 1, 4)
        else:
            in_rows = out_rows = math.ceil(m / groups_per_row(variant.groups))
            rules = Table(0, math.ceil(out_rows / TILE_ROWS), 0)
        first = Call.dense(problem._replace(m=in_rows))
        if problem.dtype == "int8":
            w_scale, x_scale = first.terms
            first = first._replace(terms=(w_scale._replace(group_stride=n), x_scale))
        else:
            first = first._replace(w_stride=n)
        return GatherCall(first, variant.group_count, m, out_rows, k * n, rules)

    def problems(self, call: GatherCall) -> Sequence[Problem]:
        return [call.first.problem(self.name)._replace(m=call.pairs, variant=str(call.variant))]

    def default(self, machine: Machine, call: GatherCall) -> Plan:
        _check_arch(machine)
        return _likely(call)[0].plan

    def stand_ins(self, machine: Machine, call: GatherCall) -> Sequence[Plan]:
        if call.dtype != "int8":
            return ()
        return [tile.plan for tile in (*_likely(call), gather_tiles.GENERAL_INT8_TILE)]

    def builds(self, call: GatherCall, plan: Plan) -> Sequence[Build]:
        return gather_plans.build(call, Tile(**plan.settings)), gather_plans.ROUTE_BUILD

    def bind(self, machine: Machine, call: GatherCall, plan: Plan) -> Bound:
        tile = gather_tiles.tile_of(call.dtype, plan)
        assert tile, "only a plan that fits is bound"
        return gather_plans.bind(machine.gpu, call, tile)
