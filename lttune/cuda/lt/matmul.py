"""One GEMM as cuBLASLt sees it.

cuBLASLt is column-major, where a row-major matrix reads as its transpose. So y = x w^T is run as
y^T = w x^T: A is the weights (K x N, transposed), B the activations (K x M) and D is N x M.
"""

import threading
import weakref
from collections.abc import Callable, Sequence
from ctypes import byref, c_float, c_int, c_int32, c_uint32, c_uint64, c_void_p, sizeof
from dataclasses import dataclass

from lttune.core.forms import Terms
from lttune.core.plan import LtPlan
from lttune.core.problem import FP8
from lttune.cuda.driver import Gpu
from lttune.cuda.lt import algorithms, cublaslt
from lttune.cuda.lt.algorithms import ALL_REDUCTIONS, INT8, Types
from lttune.cuda.lt.cublaslt import (
    Algo,
    DescAttribute,
    EpilogueKind,
    HeuristicResult,
    Preference,
    ScaleMode,
    Transpose,
)

_SET = "cublasLtMatmulDescSetAttribute"
# Stands in for the scales and the bias while the library is only asked about algorithms.
_ANY_ALIGNED_ADDRESS = 256
_NO_TERMS = Terms()


@dataclass(frozen=True, slots=True)
class Geometry:
    """Sizes, row strides in elements, the first rows' alignment, and what is computed."""

    m: int
    k: int
    n: int
    x_stride: int
    w_stride: int
    y_stride: int
    input_alignment_bytes: int = 256
    output_alignment_bytes: int = 256
    types: Types = INT8
    terms: Terms = _NO_TERMS

    def __str__(self) -> str:
        return f"M={self.m} K={self.k} N={self.n}"


@dataclass(frozen=True, slots=True)
class Fit:
    """What a plan takes on a problem that it can run."""

    workspace_bytes: int = 0
    waves: float = 0.0  # Blocks over the most that the GPU holds at once; 0 if unknown.


class Descriptors:
    """The operation and its layouts, in the order that AlgoCheck takes them. Needs no GPU."""

    def __init__(self, geometry: Geometry) -> None:
        g = self._geometry = geometry
        inputs, output = (algorithms.DATA_TYPES[dtype] for dtype in g.types)
        operation = self._own("cublasLtMatmulDesc", *g.types.sums)
        a = self._own("cublasLtMatrixLayout", inputs, g.k, g.n, g.w_stride)
        b = self._own("cublasLtMatrixLayout", inputs, g.k, g.m, g.x_stride)
        d = self._own("cublasLtMatrixLayout", output, g.n, g.m, g.y_stride)
        self.all = operation, a, b, d, d

        settings: dict[DescAttribute, int] = {DescAttribute.TRANSA: Transpose.OP_T}
        if g.terms.bias:
            settings[DescAttribute.EPILOGUE] = EpilogueKind.BIAS
            settings[DescAttribute.BIAS_DATA_TYPE] = output
        if g.terms.row_scales:
            settings[DescAttribute.A_SCALE_MODE] = ScaleMode.OUTER_VEC_32F
            settings[DescAttribute.B_SCALE_MODE] = ScaleMode.OUTER_VEC_32F
        # Releases before 12.9 know no scale for each row.
        self.is_supported = all(
            cublaslt.attempt(_SET, operation, name, byref(c_int32(value)), 4, about=g)
            for name, value in settings.items()
        )
        # By the place of each among w_scale, x_scale and bias.
        self.pointers = {2: DescAttribute.BIAS_POINTER} if g.terms.bias else {}
        if g.types.dtype == FP8:
            self.pointers |= {0: DescAttribute.A_SCALE_POINTER, 1: DescAttribute.B_SCALE_POINTER}
        self.point_at([_ANY_ALIGNED_ADDRESS] * 3)

    def point_at(self, terms: Sequence[int]) -> None:
        for place, name in self.pointers.items():
            address = byref(c_void_p(terms[place])), sizeof(c_void_p)
            cublaslt.call(_SET, self.all[0], name, *address, about=self._geometry)

    def _own(self, kind: str, *arguments: int) -> c_void_p:
        about = self._geometry
        made = cublaslt.create(f"{kind}Create", *arguments, about=about)
        weakref.finalize(self, cublaslt.call, f"{kind}Destroy", made, about=about).atexit = False
        return made


class Matmul:
    def __init__(self, gpu: Gpu, geometry: Geometry) -> None:
        self._gpu, self._geometry = gpu, geometry
        self._descriptors = Descriptors(geometry)
        self._context = cublaslt.handle(gpu), *self._descriptors.all
        # The addresses of scales and bias are part of a descriptor, so launches take turns on one.
        launched = Descriptors(geometry) if self._descriptors.pointers else self._descriptors
        self._for_launches = launched, threading.Lock()
        self._lossy_reductions = ALL_REDUCTIONS & ~geometry.types.reductions

    def fit(self, plan: LtPlan) -> Fit | None:
        """Ask the library whether `plan` can run here. It does not know the addresses; we do."""
        has = self._geometry
        algo = algorithms.to_algo(self._gpu, plan, has.types)
        needs = algorithms.capabilities(self._gpu, plan.algo_id, has.types)
        if (
            not self._descriptors.is_supported
            or plan.reduction & self._lossy_reductions
            or algo is None
            or needs is None
            or needs.input_alignment_bytes > has.input_alignment_bytes
            or needs.output_alignment_bytes > has.output_alignment_bytes
        ):
            return None
        result = HeuristicResult()
        arguments = *self._context, byref(algo), byref(result)
        if not cublaslt.attempt("cublasLtMatmulAlgoCheck", *arguments, about=has):
            return None
        return Fit(result.workspaceSize, max(0, result.wavesCount))

    def heuristic_algos(
        self, workspace_bytes: int, count: int, reductions: int = ALL_REDUCTIONS
    ) -> list[Algo]:
        """The library's own picks, its favourite first. `reductions` is a mask of schemes."""
        g = self._geometry
        inputs, output = c_uint32(g.input_alignment_bytes), c_uint32(g.output_alignment_bytes)
        wishes = {
            Preference.MAX_WORKSPACE_BYTES: c_uint64(workspace_bytes),
            Preference.REDUCTION_SCHEME_MASK: c_uint32(reductions),
            Preference.MIN_ALIGNMENT_A_BYTES: inputs,
            Preference.MIN_ALIGNMENT_B_BYTES: inputs,
            Preference.MIN_ALIGNMENT_C_BYTES: output,
            Preference.MIN_ALIGNMENT_D_BYTES: output,
        }
        results, found = (HeuristicResult * count)(), c_int()
        preference = cublaslt.create("cublasLtMatmulPreferenceCreate", about=g)
        try:
            for wish, value in wishes.items():
                setting = preference, wish, byref(value), sizeof(value)
                cublaslt.call("cublasLtMatmulPreferenceSetAttribute", *setting, about=g)
            arguments = *self._context, preference, count, results, byref(found)
            cublaslt.attempt("cublasLtMatmulAlgoGetHeuristic", *arguments, about=g)
        finally:
            cublaslt.call("cublasLtMatmulPreferenceDestroy", preference, about=g)
        return [result.algo for result in results[: found.value] if not result.state]

    def heuristic(self, workspace_bytes: int, count: int) -> list[LtPlan]:
        algos = self.heuristic_algos(workspace_bytes, count, self._geometry.types.reductions)
        return [plan for plan in map(algorithms.to_plan, algos) if self.fit(plan)]

    def launcher(
        self, algo: Algo, workspace_bytes: int
    ) -> Callable[[int, Sequence[int], int], None]:
        """Return launch(stream, addresses, workspace), for x, w, y, w_scale, x_scale and bias."""
        matmul, chosen = cublaslt.library().cublasLtMatmul, byref(algo)
        descriptors, lock = self._for_launches
        handle, (operation, a, b, d, _) = self._context[0], descriptors.all
        number = c_int32 if self._geometry.types == INT8 else c_float
        one, zero = byref(number(1)), byref(number(0))

        def launch(stream: int, addresses: Sequence[int], workspace: int) -> None:
            x, w, y = addresses[:3]
            status = matmul(
                handle, operation, one, w, a, x, b, zero, y, d, y, d,
                chosen, workspace, workspace_bytes, stream,
            )  # fmt: skip
            # Naming `self` here also keeps the descriptors alive as long as this function.
            if status:
                about = f"{self._geometry} with {algorithms.to_plan(algo)}"
                raise cublaslt.failure("cublasLtMatmul", status, about)

        def launch_with_terms(stream: int, addresses: Sequence[int], workspace: int) -> None:
            with lock:
                descriptors.point_at(addresses[3:])
                launch(stream, addresses, workspace)

        return launch_with_terms if descriptors.pointers else launch
