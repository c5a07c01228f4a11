"""A GEMM set up for timing and checking."""

import math
from abc import abstractmethod
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

from lttune.cache.entry import Settings
from lttune.core.call import FULL_ALIGNMENT, Call, Operands, addresses
from lttune.core.dtypes import FP8, ITEM_BYTES
from lttune.core.plan import Plan
from lttune.core.problem import Problem
from lttune.core.scheme import WIDE_ROTATION, Scheme
from lttune.cuda.checking import reference
from lttune.cuda.checking.reference import Product, Reference
from lttune.cuda.checking.workbench import Workbench, output_bytes
from lttune.cuda.machine import machine_of
from lttune.errors import CudaError
from lttune.kernels import quantize
from lttune.ops.operation import Operation, Rig

OUTPUT, ACTIVATIONS, WEIGHTS, SCRATCH = "the output", "the activations", "the weights", "scratch"

# Enough to take a place on nearly every SM. More would add their time to the row's.
_FEW_ROWS = 128
# A longer quantisation ends in the same way, and only that end overlaps the GEMM.
_MOST_QUANTIZED_BYTES = 2**27


def _quantizing(bench: Workbench, call: Call, rows: int, into: int) -> Callable[[], None]:
    """The kernel that a layer runs before its GEMM.

    With constant weights the two overlap, and other plans win than from one GEMM to the next.
    """
    is_fp8, k = call.dtype == FP8, call.k
    scheme = Scheme(fp8=True) if is_fp8 else Scheme(rotation=WIDE_ROTATION)
    sizes = rows, k, "float16", k, FULL_ALIGNMENT, call.x_stride
    launch = quantize.bind(
        bench.gpu, quantize.QuantizeCall(*sizes, scheme, (), True), ("x", "values", "scales")
    )
    floats = bench.random_values("floats to quantise", 2 * rows * k, "float16")
    return partial(launch, bench.stream.ptr, (floats, into, bench.buffer("their scales", 4 * rows)))


class GemmRig(Rig):
    def __init__(
        self,
        bench: Workbench,
        problem: Problem,
        settings: Settings,
        operation: Operation[Any],
        scratch_bytes: int,
    ) -> None:
        self._bench, self._problem, self._operation = bench, problem, operation
        self._call, item_bytes = operation.tuned_call(problem), ITEM_BYTES[problem.dtype]
        self._copy_bytes = math.ceil(problem.n * self._call.w_stride * item_bytes / 512) * 512
        self._copies = 1 if settings.warm else bench.cold_copies(self._copy_bytes)
        sizes_bytes = {
            OUTPUT: output_bytes(problem),
            ACTIVATIONS: problem.m * self._call.x_stride * item_bytes,
            WEIGHTS: self._copies * self._copy_bytes,
            SCRATCH: scratch_bytes,
        }
        bench.reserve(sizes_bytes | self._checking_bytes())
        out, self._scratch = (bench.buffer(b, sizes_bytes[b]) for b in (OUTPUT, SCRATCH))
        x, w = (
            bench.random_values(b, sizes_bytes[b], problem.dtype) for b in (ACTIVATIONS, WEIGHTS)
        )
        self._at = addresses(x=x, w=w, out=out, **bench.random_terms(self._call))
        self._scratch_bytes = scratch_bytes
        self._quantize: Callable[[], None] | None = None
        if self._call.constant_weights:
            unread = bench.buffer("quantised values", _FEW_ROWS * self._call.x_stride)
            self._quantize = _quantizing(bench, self._call, min(problem.m, _FEW_ROWS), unread)

    def deploy(self) -> None:
        """The quantising kernel then writes the very x that the GEMM reads."""
        if self._quantize:
            rows = min(self._call.m, _MOST_QUANTIZED_BYTES // (2 * self._call.k))
            self._quantize = _quantizing(self._bench, self._call, rows, self._at.x)

    @abstractmethod
    def _checking_bytes(self) -> dict[str, int]:
        """The large buffers that the check needs."""

    @abstractmethod
    def _output_is_right(self) -> bool: ...

    def launcher(self, plan: Plan) -> Callable[[int], None]:
        machine, stream, at = machine_of(self._bench.gpu), self._bench.stream.ptr, self._at
        fits = self._operation.fit(machine, self._call, plan)
        bound = fits and self._operation.bind(machine, self._call, plan)
        if not bound or bound.scratch_bytes > self._scratch_bytes:
            raise CudaError(f"{plan} does not fit {self._problem}")

        def launch(turn: int) -> None:
            if self._quantize:
                self._quantize()
            w = at.w + turn % self._copies * self._copy_bytes
            bound.launch(stream, Operands(at.x, w, *at[2:]), self._scratch)

        return launch

    def is_right(self, plan: Plan) -> bool:
        return self.writes_right_output(self.launcher(plan))

    def writes_right_output(self, launch: Callable[[int], None]) -> bool:
        self._bench.poisoned(OUTPUT, output_bytes(self._problem))
        launch(0)
        return self._output_is_right()


class Int8Rig(GemmRig):
    """Every plan must give the same bits, so checksums of the rows will do."""

    def _checking_bytes(self) -> dict[str, int]:
        return {}

    @cached_property
    def _expected(self) -> bytes:
        return self._bench.checksums(self._call, self._at, of_reference=True)

    def _output_is_right(self) -> bool:
        return self._bench.checksums(self._call, self._at, of_reference=False) == self._expected


class FloatRig(GemmRig):
    def _checking_bytes(self) -> dict[str, int]:
        return {reference.BUFFER: reference.reference_bytes(self._problem, self._problem.m)}

    @cached_property
    def _reference(self) -> Reference:
        p, at = self._problem, self._at
        strides = 1, p.k, self._call.variant.row_scales
        product = Product(p.m, at.x, at.w, *strides, at.w_scale, at.x_scale, at.bias)
        return Reference(self._bench, p, p.m, [product])

    def _output_is_right(self) -> bool:
        return self._reference.matches(self._at.out, self._problem.k)
