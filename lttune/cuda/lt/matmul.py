"""One GEMM as cuBLASLt sees it.

cuBLASLt is column-major, where a row-major matrix reads as its transpose. So y = x w^T is run as
y^T = w x^T: A is the weights (K x N, transposed), B the activations (K x M) and D is N x M.
"""

import threading
import weakref
from collections.abc import Callable
from ctypes import byref, c_float, c_int, c_int32, c_uint32, c_uint64, c_void_p, sizeof

from lttune.core.call import FULL_ALIGNMENT, Call, Operands
from lttune.core.dtypes import FP8
from lttune.core.plan import Fit, LtPlan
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
_ANY_ALIGNED_ADDRESSES: Operands[int] = Operands._make([FULL_ALIGNMENT] * len(Operands._fields))


class Descriptors:
    """The operation and its layouts, in the order that AlgoCheck takes them. Needs no GPU."""

    def __init__(self, call: Call) -> None:
        self._call, types, variant = call, Types(call.dtype, call.out_dtype), call.variant
        inputs, output = (algorithms.DATA_TYPES[dtype] for dtype in types)
        operation = self._own("cublasLtMatmulDesc", *types.sums)
        a = self._own("cublasLtMatrixLayout", inputs, call.k, call.n, call.w_stride)
        b = self._own("cublasLtMatrixLayout", inputs, call.k, call.m, call.x_stride)
        d = self._own("cublasLtMatrixLayout", output, call.n, call.m, call.out_stride)
        self.all = operation, a, b, d, d

        settings: dict[DescAttribute, int] = {DescAttribute.TRANSA: Transpose.OP_T}
        if variant.bias:
            settings[DescAttribute.EPILOGUE] = EpilogueKind.BIAS
            settings[DescAttribute.BIAS_DATA_TYPE] = output
        if variant.row_scales:
            settings[DescAttribute.A_SCALE_MODE] = ScaleMode.OUTER_VEC_32F
            settings[DescAttribute.B_SCALE_MODE] = ScaleMode.OUTER_VEC_32F
        # Releases before 12.9 know no scale for each row.
        self.is_supported = all(
            cublaslt.attempt(_SET, operation, name, byref(c_int32(value)), 4, about=call)
            for name, value in settings.items()
        )
        self.pointers = {"bias": DescAttribute.BIAS_POINTER} if variant.bias else {}
        if call.dtype == FP8:
            self.pointers["w_scale"] = DescAttribute.A_SCALE_POINTER
            self.pointers["x_scale"] = DescAttribute.B_SCALE_POINTER
        self.point_at(_ANY_ALIGNED_ADDRESSES)

    def point_at(self, addresses: Operands[int]) -> None:
        for term, name in self.pointers.items():
            address = byref(c_void_p(getattr(addresses, term))), sizeof(c_void_p)
            cublaslt.call(_SET, self.all[0], name, *address, about=self._call)

    def _own(self, kind: str, *arguments: int) -> c_void_p:
        about = self._call
        made = cublaslt.create(f"{kind}Create", *arguments, about=about)
        weakref.finalize(self, cublaslt.call, f"{kind}Destroy", made, about=about).atexit = False
        return made


class Matmul:
    def __init__(self, gpu: Gpu, call: Call) -> None:
        self._gpu, self._call, self._types = gpu, call, Types(call.dtype, call.out_dtype)
        self._descriptors = Descriptors(call)
        self._context = cublaslt.handle(gpu), *self._descriptors.all
        # The addresses of scales and bias are part of a descriptor, so launches take turns on one.
        launched = Descriptors(call) if self._descriptors.pointers else self._descriptors
        self._for_launches = launched, threading.Lock()
        self._lossy_reductions = ALL_REDUCTIONS & ~self._types.reductions

    def fit(self, plan: LtPlan) -> Fit | None:
        """Ask the library whether `plan` can run here. It does not know the addresses; we do."""
        has = self._call
        algo = algorithms.to_algo(self._gpu, plan, self._types)
        needs = algorithms.capabilities(self._gpu, plan.algo_id, self._types)
        if (
            not self._descriptors.is_supported
            or plan.reduction & self._lossy_reductions
            or algo is None
            or needs is None
            or needs.input_alignment_bytes > has.input_alignment_bytes
            or needs.output_alignment_bytes > has.out_alignment_bytes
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
        call = self._call
        inputs, output = c_uint32(call.input_alignment_bytes), c_uint32(call.out_alignment_bytes)
        wishes = {
            Preference.MAX_WORKSPACE_BYTES: c_uint64(workspace_bytes),
            Preference.REDUCTION_SCHEME_MASK: c_uint32(reductions),
            Preference.MIN_ALIGNMENT_A_BYTES: inputs,
            Preference.MIN_ALIGNMENT_B_BYTES: inputs,
            Preference.MIN_ALIGNMENT_C_BYTES: output,
            Preference.MIN_ALIGNMENT_D_BYTES: output,
        }
        results, found = (HeuristicResult * count)(), c_int()
        preference = cublaslt.create("cublasLtMatmulPreferenceCreate", about=call)
        try:
            for wish, value in wishes.items():
                setting = preference, wish, byref(value), sizeof(value)
                cublaslt.call("cublasLtMatmulPreferenceSetAttribute", *setting, about=call)
            arguments = *self._context, preference, count, results, byref(found)
            cublaslt.attempt("cublasLtMatmulAlgoGetHeuristic", *arguments, about=call)
        finally:
            cublaslt.call("cublasLtMatmulPreferenceDestroy", preference, about=call)
        return [result.algo for result in results[: found.value] if not result.state]

    def heuristic(self, workspace_bytes: int, count: int) -> list[LtPlan]:
        algos = self.heuristic_algos(workspace_bytes, count, self._types.reductions)
        return [plan for plan in map(algorithms.to_plan, algos) if self.fit(plan)]

    def launcher(
        self, algo: Algo, workspace_bytes: int
    ) -> Callable[[int, Operands[int], int], None]:
        """Return launch(stream, addresses, workspace)."""
        matmul, chosen = cublaslt.library().cublasLtMatmul, byref(algo)
        descriptors, lock = self._for_launches
        handle, (operation, a, b, d, _) = self._context[0], descriptors.all
        number = c_int32 if self._types == INT8 else c_float
        one, zero = byref(number(1)), byref(number(0))

        def launch(stream: int, addresses: Operands[int], workspace: int) -> None:
            x, w, y = addresses.x, addresses.w, addresses.out
            status = matmul(
                handle, operation, one, w, a, x, b, zero, y, d, y, d,
                chosen, workspace, workspace_bytes, stream,
            )  # fmt: skip
            # Naming `self` here also keeps the descriptors alive as long as this function.
            if status:
                about = f"{self._call} with {algorithms.to_plan(algo)}"
                raise cublaslt.failure("cublasLtMatmul", status, about)

        def launch_with_terms(stream: int, addresses: Operands[int], workspace: int) -> None:
            with lock:
                descriptors.point_at(addresses)
                launch(stream, addresses, workspace)

        return launch_with_terms if descriptors.pointers else launch
