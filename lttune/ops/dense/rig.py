"""A GEMM set up for timing and checking."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property
from typing import Any

from lttune.cache.entry import Settings
from lttune.core.forms import Terms
from lttune.core.plan import Plan
from lttune.core.problem import FP8, ITEM_BYTES, Problem
from lttune.cuda.checking import reference
from lttune.cuda.checking.reference import Product, Reference
from lttune.cuda.checking.workbench import Workbench, output_bytes
from lttune.errors import CudaError
from lttune.kernels.call import Bound
from lttune.ops.operation import Operation

OUTPUT, ACTIVATIONS, WEIGHTS, SCRATCH = "the output", "the activations", "the weights", "scratch"


class GemmRig(ABC):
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
        self._copy_bytes = math.ceil(problem.n * problem.k * item_bytes / 512) * 512
        self._copies = 1 if settings.warm else bench.cold_copies(self._copy_bytes)
        sizes_bytes = {
            OUTPUT: output_bytes(problem),
            ACTIVATIONS: problem.m * problem.k * item_bytes,
            WEIGHTS: self._copies * self._copy_bytes,
            SCRATCH: scratch_bytes,
        }
        bench.reserve(sizes_bytes | self._checking_bytes())
        self._y, self._scratch = (bench.buffer(b, sizes_bytes[b]) for b in (OUTPUT, SCRATCH))
        self._x, self._w = (
            bench.random_values(b, sizes_bytes[b], problem.dtype) for b in (ACTIVATIONS, WEIGHTS)
        )
        self._scratch_bytes, self._terms = scratch_bytes, self._random_terms()

    @abstractmethod
    def _checking_bytes(self) -> dict[str, int]:
        """The large buffers that the check needs."""

    @abstractmethod
    def _random_terms(self) -> tuple[int, int, int]:
        """The addresses of w_scale, x_scale and the bias; 0 where absent."""

    @abstractmethod
    def _output_is_right(self) -> bool: ...

    def launcher(self, plan: Plan) -> Callable[[int], None]:
        bound = self._operation.bind(self._bench.gpu, self._call, plan)
        if bound is None or bound.scratch_bytes > self._scratch_bytes:
            raise CudaError(f"{plan} does not fit {self._problem}")
        return self.rotating(bound)

    def rotating(self, bound: Bound) -> Callable[[int], None]:
        stream = self._bench.stream.ptr

        def launch(turn: int) -> None:
            w = self._w + turn % self._copies * self._copy_bytes
            bound.launch(stream, (self._x, w, self._y, *self._terms), self._scratch)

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

    def _random_terms(self) -> tuple[int, int, int]:
        return *self._bench.random_scales(self._problem.n, self._problem.m, "int8"), 0

    @cached_property
    def _expected(self) -> bytes:
        return self._bench.reference_checksums(self._problem, self._x, self._w, *self._terms[:2])

    def _output_is_right(self) -> bool:
        return self._bench.output_checksums(self._problem, self._y) == self._expected


class FloatRig(GemmRig):
    def _checking_bytes(self) -> dict[str, int]:
        return {reference.BUFFER: reference.reference_bytes(self._problem, self._problem.m)}

    def _random_terms(self) -> tuple[int, int, int]:
        p, bench, bias = self._problem, self._bench, 0
        if Terms.of(p.variant).bias:
            bias = bench.random_values("the bias", p.n * ITEM_BYTES[p.out_dtype], p.out_dtype)
        return *(bench.random_scales(p.n, p.m, FP8) if p.dtype == FP8 else (0, 0)), bias

    @cached_property
    def _reference(self) -> Reference:
        p = self._problem
        strides = 1, p.k, Terms.of(p.variant).row_scales
        product = Product(self._x, self._w, *self._terms, 0, 0, *strides)
        return Reference(self._bench, p, p.m, [(product, p.m)])

    def _output_is_right(self) -> bool:
        return self._reference.matches(self._y, self._problem.k)
