"""The GEMMs of a model's layers that run on lttune, in the terms of `lttune tune`."""

from typing import Any, NamedTuple

from torch import nn

from lttune.cache.entry import Origin, Source
from lttune.cache.lookup import Cache
from lttune.cache.selection import reaches_down_to, select
from lttune.core.problem import Shape
from lttune.core.variant import asked_variant, checked_form
from lttune.cuda import driver
from lttune.cuda.lt import cublaslt
from lttune.ops import GATHER, GEMM, GEMM_DEQUANT, operation_of, problems_of

# Beyond this, an engine's steps are no faster on our fp8 plans than on vLLM's own kernel.
MOST_FP8_TOKENS = 32
INT8_OPS = GEMM_DEQUANT.name, GATHER.name


class Product(NamedTuple):
    k: int
    n: int
    dtype: str = "int8"
    scales: str = "tensor"
    bias: bool = False
    experts: int | None = None
    top_k: int = 1

    @property
    def is_fp8(self) -> bool:
        return self.dtype == "fp8"

    def shape(self, tokens: int) -> Shape:
        variant = asked_variant(self.bias, self.scales, None, self.experts)
        form = checked_form(self.dtype, "", variant)
        return Shape.checked(tokens * self.top_k, self.k, self.n, *form)

    def is_tuned(self, rows: Cache | None, out_dtype: str) -> bool:
        """Whether there is a row for it on this GPU, at an M that lttune gets to run."""
        if rows is None:
            return False
        ops = (GEMM.name,) if self.is_fp8 else INT8_OPS
        (problem,) = problems_of([self.shape(1)], ops, out_dtype, False)
        here = Origin(Source.MEASURED, driver.current_gpu().name, cublaslt.version())
        if not self.is_fp8:
            return select(rows, problem, here) is not None
        operation = operation_of(problem)
        serving = operation.problems(operation.tuned_call(problem))
        row = next(filter(None, (select(rows, p, here, exact=True) for p in serving)), None)
        return row is not None and reaches_down_to(row, MOST_FP8_TOKENS)


def layers_of(model: nn.Module) -> dict[str, Any]:
    """Those that our methods or our fp8 kernel have taken. Each lists its `lttune_products`."""
    return {name: m for name, m in model.named_modules() if "lttune_products" in vars(m)}
