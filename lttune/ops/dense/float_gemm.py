"""bfloat16, float16 and fp8 on cuBLASLt, with a bias and, for fp8, scales."""

import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace

from lttune.cache.entry import DEFAULT_WORKSPACE_BYTES, Settings
from lttune.core.call import TERMS, Call, Operands
from lttune.core.dtypes import FP8, HALF_DTYPES
from lttune.core.plan import Fit, LtPlan, Plan
from lttune.core.problem import Problem, Shape
from lttune.core.space import Space
from lttune.core.variant import Variant
from lttune.cuda.checking.workbench import Workbench
from lttune.cuda.functions import Function
from lttune.cuda.machine import Machine
from lttune.kernels import fused
from lttune.kernels.binding import Bound, aligned, bind_gemm, gemm_build
from lttune.kernels.plain import PLAIN
from lttune.ops.dense import float_space, lt_plans
from lttune.ops.dense.arguments import gemm_call
from lttune.ops.dense.rig import FloatRig
from lttune.ops.operation import Budget, Goal, Operation

_THREADS = 256
_TERM_ALIGNMENT_BYTES = 16
_NO_FP8 = (
    "cuBLASLt has no fp8 algorithm for K={call.k} N={call.n} here, so a far slower kernel runs. It "
    "needs sm_89 and multiples of 16; for a scale for each row, sm_90 and cuBLASLt 12.9"
)
# About a hundred plans. The library takes 5 ms to load each kernel that it has not run yet, and
# six times as many plans gain under 0.3%.
_GOAL = Goal(budget=Budget(ms=14, launches=30, new_ground=1.4))
# From this M on, even a short float GEMM meets the power limit when it is run again and again.
# An H100's clock takes about 60 ms to come down to it.
_POWER_LIMITED_M, _POWER_LIMITED_GOAL = 256, replace(_GOAL, load_ms=80)


def cublaslt_reads_terms(call: Call) -> bool:
    """It takes only dense, aligned vectors, and with a scale for each row it needs both."""
    has_row_scales = call.variant.row_scales
    if has_row_scales and not {"w_scale", "x_scale"} <= {term.name for term in call.terms}:
        return False
    for term in call.terms:
        count = call.m if TERMS[term.name].is_per_token else call.n
        is_vector = count > 1 and (has_row_scales or term.name == "bias")
        is_aligned = term.alignment_bytes >= _TERM_ALIGNMENT_BYTES
        if term.is_number or not is_aligned or (is_vector and term.stride != 1):
            return False
    return True


def _after_copying_terms(machine: Machine, call: Call, matmul: Bound) -> Bound:
    function = Function(machine.gpu, gemm_build(call, "operands/copy_terms"), _THREADS)
    copy = bind_gemm(function, math.ceil(max(call.m, call.n) / _THREADS), call)
    vector_bytes = aligned(4 * max(call.m, call.n))

    def launch(stream: int, at: Operands[int], scratch: int) -> None:
        w_scale, x_scale, bias, workspace = (scratch + i * vector_bytes for i in range(4))
        copy.launch(stream, at._replace(x=x_scale, w=w_scale, out=bias), 0)
        matmul.launch(stream, at._replace(w_scale=w_scale, x_scale=x_scale, bias=bias), workspace)

    return Bound(launch, 3 * vector_bytes + matmul.scratch_bytes)


class FloatGemm(Operation[Call]):
    name = "gemm"
    dtypes = (*HALF_DTYPES, FP8)
    # Another epilogue runs another kernel of cuBLASLt's, which nobody has timed or checked.
    needs_exact_row = True
    call = staticmethod(gemm_call)

    def problem(self, shape: Shape, out_dtype: str, variant: str) -> Problem | None:
        if Variant.of(shape.variant).group_count:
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

    def space(self, machine: Machine, problem: Problem, workspace_bytes: int) -> Space:
        call = self.tuned_call(problem)
        if picks := lt_plans.heuristic(machine, call, workspace_bytes, lt_plans.HEURISTIC_PICKS):
            return float_space.narrowed(machine, call, picks, workspace_bytes)
        return Space([PLAIN], [], lambda plan: Fit() if plan == PLAIN else None)

    def fit(self, machine: Machine, call: Call, plan: Plan) -> Fit | None:
        if isinstance(plan, LtPlan):
            return lt_plans.fit(machine, call, plan)
        return Fit() if plan == PLAIN else None

    def rig(self, bench: Workbench, problem: Problem, settings: Settings) -> FloatRig:
        return FloatRig(bench, problem, settings, self, settings.workspace_limit_bytes)

    def tuned_call(self, problem: Problem) -> Call:
        return Call.dense(problem)

    def problems(self, call: Call) -> Sequence[Problem]:
        return [call.problem(self.name)]

    def default(self, machine: Machine, call: Call) -> Plan:
        picks = lt_plans.heuristic(machine, call, DEFAULT_WORKSPACE_BYTES, 1)
        return picks[0] if picks else PLAIN

    def bind(self, machine: Machine, call: Call, plan: Plan) -> Bound:
        if not isinstance(plan, LtPlan):
            if call.dtype == FP8:
                warnings.warn(_NO_FP8.format(call=call), RuntimeWarning, stacklevel=1)
            return fused.bind(machine.gpu, call, plan)
        matmul = lt_plans.bind(machine, call, plan)
        return matmul if cublaslt_reads_terms(call) else _after_copying_terms(machine, call, matmul)
