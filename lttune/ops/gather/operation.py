"""Gather, GEMM and scatter. M counts the pairs of an input and an output row, in all groups."""

import math
from collections.abc import Mapping, Sequence

from lttune.cache.entry import Settings
from lttune.core.forms import GATHER_DTYPES, Grouping
from lttune.core.plan import Plan
from lttune.core.problem import Problem, Shape
from lttune.cuda import nvrtc
from lttune.cuda.checking.workbench import Workbench
from lttune.cuda.driver import Gpu
from lttune.cuda.lt.algorithms import Types
from lttune.cuda.lt.matmul import Fit, Geometry
from lttune.errors import ArgumentError
from lttune.kernels import gather_tiles
from lttune.kernels.call import Bound, Call
from lttune.kernels.gather_tiles import TILE_ROWS, Tile
from lttune.kernels.space import Space
from lttune.ops.gather import plans as gather_plans
from lttune.ops.gather.plans import GatherCall, Routing
from lttune.ops.gather.rig import GatherRig, groups_per_row
from lttune.ops.gather.table import Table
from lttune.ops.operation import Goal, Runnable

_USUAL_TOP_K = 8
# Tiles are timed on a made-up rulebook, and a real one moves them against each other by this much.
_RULEBOOK_GOAL = Goal(min_gain=0.1)


def _likely(call: GatherCall) -> list[Tile]:
    g = call.first.geometry
    return gather_tiles.likely_tiles(call.dtype, call.pairs / call.groups, g.k, g.n)


class GatherGemmScatter(Runnable[GatherCall]):
    name = "gather_gemm_scatter"
    dtypes = GATHER_DTYPES
    needs_exact_row = False

    def problem(self, shape: Shape, out_dtype: str, variant: str) -> Problem | None:
        if not Grouping.of(shape.variant):
            return None
        out_dtype = shape.out_dtype or out_dtype if shape.dtype == "int8" else shape.dtype
        return Problem(shape.m, shape.k, shape.n, self.name, shape.dtype, out_dtype, shape.variant)

    def goals(self, problems: Sequence[Problem]) -> Mapping[Problem, Sequence[Goal]]:
        routed = {
            p for p in problems if (grouping := Grouping.of(p.variant)) and grouping.is_routed
        }
        return {p: (Goal() if p in routed else _RULEBOOK_GOAL,) for p in problems}

    def axis_names(self, plan: Plan) -> Sequence[tuple[str, ...]]:
        return [Tile._fields] if plan.family == gather_tiles.KERNEL else []

    def space(self, gpu: Gpu, problem: Problem, workspace_bytes: int) -> Space:
        """So few tiles suit a shape that all of them are screened."""
        call = self.tuned_call(problem)
        nvrtc.compile_all([gather_plans.build(call, tile) for tile in _likely(call)], gpu.arch)
        plans: list[Plan] = [tile.plan for tile in _likely(call)]
        return Space(plans, [], lambda plan: Fit() if plan in plans else None)

    def fit(self, gpu: Gpu, problem: Problem, plan: Plan) -> Fit | None:
        return Fit() if gather_tiles.tile_of(problem.dtype, plan) else None

    def rig(self, bench: Workbench, problem: Problem, settings: Settings) -> GatherRig:
        return GatherRig(bench, problem, settings, self.tuned_call(problem))

    def tuned_call(self, problem: Problem) -> GatherCall:
        """A rulebook's table is left for the rig to make."""
        m, k, n = problem.m, problem.k, problem.n
        if (grouping := Grouping.of(problem.variant)) is None:
            raise ArgumentError(f"{self.name} needs groups or experts")
        rules: Table | Routing
        if grouping.is_routed:
            top_k = math.gcd(m, _USUAL_TOP_K)
            in_rows, out_rows, rules = m // top_k, m, Routing(top_k, top_k, 1, 4)
        else:
            in_rows = out_rows = math.ceil(m / groups_per_row(grouping.groups))
            rules = Table(0, math.ceil(out_rows / TILE_ROWS), 0)
        strides = k, k if problem.dtype == "int8" else n, n
        geometry = Geometry(in_rows, k, n, *strides, types=Types(problem.dtype, problem.out_dtype))
        first = Call(geometry, problem.out_dtype)
        return GatherCall(first, grouping.groups, m, out_rows, (k * n, n, n), rules)

    def problems(self, call: GatherCall) -> Sequence[Problem]:
        g = call.first.geometry
        form = call.dtype, call.out_dtype, str(call.grouping)
        return [Problem(call.pairs, g.k, g.n, self.name, *form)]

    def default(self, gpu: Gpu, call: GatherCall) -> Plan:
        return _likely(call)[0].plan

    def bind(self, gpu: Gpu, call: GatherCall, plan: Plan) -> Bound | None:
        tile = gather_tiles.tile_of(call.dtype, plan)
        return gather_plans.bind(gpu, call, tile) if tile else None
