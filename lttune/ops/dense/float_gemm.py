"""bfloat16, float16 and fp8 on cuBLASLt, with a bias. fp8 has scales, and our kernels too."""

import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace

from lttune.cache.entry import DEFAULT_WORKSPACE_BYTES, Role, Settings
from lttune.core.call import TERMS, Call, Operands
from lttune.core.dtypes import FP8, HALF_DTYPES
from lttune.core.plan import Fit, LtPlan, Plan
from lttune.core.problem import Problem, Shape
from lttune.core.space import Space
from lttune.core.variant import Variant
from lttune.cuda import compiling
from lttune.cuda.checking.workbench import Workbench
from lttune.cuda.driver import Gpu
from lttune.cuda.functions import Function
from lttune.cuda.machine import Machine
from lttune.cuda.nvrtc import Build
from lttune.kernels import fused
from lttune.kernels.binding import Bound, aligned, bind_gemm, gemm_build
from lttune.kernels.plain import PLAIN
from lttune.ops.dense import float_space, lt_plans
from lttune.ops.dense.arguments import gemm_call
from lttune.ops.dense.dense_gemm import FUSED_FAMILIES, DenseGemm, check_fused, fused_builds
from lttune.ops.dense.rig import FloatRig
from lttune.ops.operation import Budget, Goal

_THREADS = 256
# Our fp8 kernels are the default where fetching weights early makes them worth compiling.
_MOST_EARLY_TOKENS = 256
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


def _is_cublaslt(plan: Plan) -> bool:
    return isinstance(plan, LtPlan)


# For programs that can run nothing else. A second goal gets three tenths of its budget.
_CUBLASLT_GOAL = Goal(Role.CUBLASLT, _is_cublaslt, budget=Budget(ms=40, launches=100, least_ms=40))


def cublaslt_reads_terms(call: Call) -> bool:
    """It takes only dense, aligned vectors, and with a scale for each row it needs both."""
    has_row_scales = call.variant.row_scales
    if has_row_scales and not {"w_scale", "x_scale"} <= {term.name for term in call.terms}:
        return False
    for term in call.terms:
        count = call.m if TERMS[term.name].is_per_token else call.n
        is_vector = count > 1 and (has_row_scales or term.name == "bias")
        is_aligned = term.alignment_bytes >= _TERM_ALIGNMENT_BYTES
        if term.name == "bias" and term.dtype != call.out_dtype:
            return False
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


class FloatGemm(DenseGemm):
    name = "gemm"
    dtypes = (*HALF_DTYPES, FP8)
    # Another epilogue runs another kernel of cuBLASLt's, which nobody has timed or checked.
    needs_exact_row = True
    call = staticmethod(gemm_call)

    def problem(self, shape: Shape, out_dtype: str, variant: str) -> Problem | None:
        if Variant.of(shape.variant).group_count:
            return None
        usual = out_dtype if shape.dtype == FP8 or out_dtype == "float32" else shape.dtype
        is_constant = shape.dtype == FP8 and Variant.of(variant).constant_weights
        whole = Variant.of(shape.variant)._replace(constant_weights=is_constant)
        form = shape.dtype, shape.out_dtype or usual, str(whole)
        return Problem(shape.m, shape.k, shape.n, self.name, *form)

    def goals(self, problems: Sequence[Problem]) -> Mapping[Problem, Sequence[Goal]]:
        return {
            p: (_GOAL if p.m < _POWER_LIMITED_M else _POWER_LIMITED_GOAL,)
            + (_CUBLASLT_GOAL,) * (p.dtype == FP8)
            for p in problems
        }

    def space(self, machine: Machine, problem: Problem, workspace_bytes: int) -> Space:
        gpu, call = machine.gpu, self.tuned_call(problem)
        if picks := lt_plans.heuristic(machine, call, workspace_bytes, lt_plans.HEURISTIC_PICKS):
            theirs = float_space.narrowed(machine, call, picks, workspace_bytes)
        else:
            theirs = Space((), (), lambda _: None)

        def check(plan: Plan) -> Fit | None:
            if isinstance(plan, LtPlan):
                return theirs.fit(plan)
            return Fit() if plan in hints else check_fused(gpu, call, plan)

        hints = [*theirs.hints, *fused.hints(gpu, call)] or [PLAIN]
        compiling.compile_all(gpu, self.search_builds(gpu, problem))
        return Space(hints, [*theirs.families, *FUSED_FAMILIES * (call.dtype == FP8)], check)

    def search_builds(self, gpu: Gpu, problem: Problem) -> Sequence[Build]:
        return fused_builds(gpu, self.tuned_call(problem)) if problem.dtype == FP8 else ()

    def fit(self, machine: Machine, call: Call, plan: Plan) -> Fit | None:
        if isinstance(plan, LtPlan):
            return lt_plans.fit(machine, call, plan)
        return Fit() if fused.fits(machine.gpu, call, plan) else None

    def rig(self, bench: Workbench, problem: Problem, settings: Settings) -> FloatRig:
        return FloatRig(bench, problem, settings, self, settings.workspace_limit_bytes)

    def problems(self, call: Call) -> Sequence[Problem]:
        """constant_weights changes no result, so a row of the other kind will do."""
        other = call._replace(constant_weights=not call.constant_weights)
        return [call.problem(self.name), *[other.problem(self.name)] * (call.dtype == FP8)]

    def default(self, machine: Machine, call: Call) -> Plan:
        is_early = call.constant_weights and call.m <= _MOST_EARLY_TOKENS
        if is_early and (own := fused.hints(machine.gpu, call)):
            return own[0]
        picks = lt_plans.heuristic(machine, call, DEFAULT_WORKSPACE_BYTES, 1)
        return picks[0] if picks else (*fused.hints(machine.gpu, call), PLAIN)[0]

    def bind(self, machine: Machine, call: Call, plan: Plan) -> Bound:
        if not isinstance(plan, LtPlan):
            if call.dtype == FP8 and plan == PLAIN:
                warnings.warn(_NO_FP8.format(call=call), RuntimeWarning, stacklevel=1)
            return fused.bind(machine.gpu, call, plan)
        matmul = lt_plans.bind(machine, call, plan)
        return matmul if cublaslt_reads_terms(call) else _after_copying_terms(machine, call, matmul)
