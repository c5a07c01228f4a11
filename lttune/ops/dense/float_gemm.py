"""bfloat16, float16 and fp8 on cuBLASLt, with a bias and, for fp8, scales."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from lttune.cache.entry import DEFAULT_WORKSPACE_BYTES, Settings
from lttune.core.forms import Grouping
from lttune.core.plan import KernelPlan, LtPlan, Plan
from lttune.core.problem import FP8, HALF_DTYPES, Problem, Shape
from lttune.cuda.checking.workbench import Workbench
from lttune.cuda.driver import Gpu
from lttune.cuda.kernels import Kernel
from lttune.cuda.lt.matmul import Fit
from lttune.cuda.nvrtc import Build
from lttune.kernels.call import Addresses, Bound, Call, pack_addresses
from lttune.kernels.family import bind_plain
from lttune.kernels.space import Space
from lttune.ops.dense import float_space, lt_plans
from lttune.ops.dense.rig import FloatRig
from lttune.ops.operation import Budget, Goal, Runnable

_TILE, _THREADS = 64, 256  # As in plain.cu.
PLAIN = KernelPlan.of("plain", tile_m=_TILE, tile_n=_TILE)
# About a hundred plans. The library takes 5 ms to load each kernel that it has not run yet, and
# six times as many plans gain under 0.3%.
_GOAL = Goal(budget=Budget(ms=14, launches=30, new_ground=1.4))
# From this M on, even a short float GEMM meets the power limit when it is run again and again.
# An H100's clock takes about 60 ms to come down to it.
_POWER_LIMITED_M, _POWER_LIMITED_GOAL = 256, replace(_GOAL, load_ms=80)


def plain_build(call: Call) -> Build:
    return call.build("gemm/plain", in_dtype=call.dtype)


def _after_copying_terms(gpu: Gpu, call: Call, matmul: Bound) -> Bound:
    g, packed = call.geometry, call.packed()
    copy = Kernel(gpu, call.build("operands/copy_terms"), _THREADS).launcher(
        math.ceil(max(g.m, g.n) / _THREADS)
    )
    vector_bytes = math.ceil(4 * max(g.m, g.n) / 256) * 256

    def launch(stream: int, addresses: Addresses, scratch: int) -> None:
        w_scale, x_scale, bias, workspace = (scratch + i * vector_bytes for i in range(4))
        copy(stream, pack_addresses(x_scale, w_scale, bias, *addresses[3:]) + packed)
        matmul.launch(stream, (*addresses[:3], w_scale, x_scale, bias), workspace)

    return Bound(launch, 3 * vector_bytes + matmul.scratch_bytes)


class FloatGemm(Runnable[Call]):
    name = "gemm"
    dtypes = (*HALF_DTYPES, FP8)
    # Another epilogue runs another kernel of cuBLASLt's, which nobody has timed or checked.
    needs_exact_row = True

    def problem(self, shape: Shape, out_dtype: str, variant: str) -> Problem | None:
        if Grouping.of(shape.variant):
            return None
        usual = out_dtype if shape.dtype == FP8 or out_dtype == "float32" else shape.dtype
        form = shape.dtype, shape.out_dtype or usual, shape.variant
        return Problem(shape.m, shape.k, shape.n, self.name, *form)

    def goals(self, problems: Sequence[Problem]) -> Mapping[Problem, Sequence[Goal]]:
        return {p: (_GOAL if p.m < _POWER_LIMITED_M else _POWER_LIMITED_GOAL,) for p in problems}

    def axis_names(self, plan: Plan) -> Sequence[tuple[str, ...]]:
        if isinstance(plan, LtPlan):
            return lt_plans.AXIS_NAMES
        return [tuple(PLAIN.settings)] if plan == PLAIN else []

    def space(self, gpu: Gpu, problem: Problem, workspace_bytes: int) -> Space:
        call = self.tuned_call(problem)
        if picks := lt_plans.heuristic(gpu, call, workspace_bytes, lt_plans.HEURISTIC_PICKS):
            return float_space.narrowed(gpu, call, picks, workspace_bytes)
        return Space([PLAIN], [], lambda plan: Fit() if plan == PLAIN else None)

    def fit(self, gpu: Gpu, problem: Problem, plan: Plan) -> Fit | None:
        if isinstance(plan, LtPlan):
            return lt_plans.fit(gpu, self.tuned_call(problem), plan)
        return Fit() if plan == PLAIN else None

    def rig(self, bench: Workbench, problem: Problem, settings: Settings) -> FloatRig:
        return FloatRig(bench, problem, settings, self, settings.workspace_limit_bytes)

    def tuned_call(self, problem: Problem) -> Call:
        return Call.dense(problem)

    def problems(self, call: Call) -> Sequence[Problem]:
        g = call.geometry
        return [Problem(g.m, g.k, g.n, self.name, *g.types, str(g.terms))]

    def default(self, gpu: Gpu, call: Call) -> Plan:
        picks = lt_plans.heuristic(gpu, call, DEFAULT_WORKSPACE_BYTES, 1)
        return picks[0] if picks else PLAIN

    def bind(self, gpu: Gpu, call: Call, plan: Plan) -> Bound | None:
        if plan == PLAIN:
            blocks = math.ceil(call.geometry.m / _TILE) * math.ceil(call.geometry.n / _TILE)
            return bind_plain(Kernel(gpu, plain_build(call), _THREADS), blocks, call)
        matmul = lt_plans.bind(gpu, call, plan) if isinstance(plan, LtPlan) else None
        if matmul and not call.epilogue.is_dense:
            return _after_copying_terms(gpu, call, matmul)
        return matmul
