"""The log's line about a loaded model: how much of it runs on lttune, and on tuned plans."""

import os
from dataclasses import dataclass
from typing import Any

from torch import nn
from vllm.model_executor.layers.linear import LinearBase

from lttune.cache.entry import Origin, Source
from lttune.cache.selection import reaches_down_to, select
from lttune.core.dtypes import dtype_name
from lttune.core.problem import Shape
from lttune.core.variant import asked_variant, checked_form
from lttune.cuda import driver
from lttune.cuda.lt import cublaslt
from lttune.ops import problems_of
from lttune.runtime.caches import CACHE_VARIABLE, cache_in_use, rows_of
from lttune.vllm import fp8, log, say_it_is_off


@dataclass(frozen=True)
class Product:
    """A layer's GEMM, in the terms of `lttune tune`. Our kernels set it as `lttune_product`."""

    k: int
    n: int
    dtype: str = "int8"
    scales: str = "tensor"
    bias: bool = False

    @property
    def is_fp8(self) -> bool:
        return self.dtype == "fp8"

    def is_tuned(self, out_dtype: str) -> bool:
        """Whether the cache has a row for it on this GPU, at an M that lttune gets to run."""
        if (rows := rows_of(cache_in_use(None))) is None:
            return False
        form = checked_form(self.dtype, "", asked_variant(self.bias, self.scales, None, None))
        op = "gemm" if self.is_fp8 else "gemm_dequant"
        (problem,) = problems_of([Shape.checked(1, self.k, self.n, *form)], (op,), out_dtype, False)
        here = Origin(Source.MEASURED, driver.current_gpu().name, cublaslt.version())
        row = select(rows, problem, here, exact=self.is_fp8)
        return row is not None and (not self.is_fp8 or reaches_down_to(row, fp8.MOST_TOKENS))


def _why_none(offered: list[Product], model_config: Any) -> str:
    if offered:
        return (
            f"fp8 layers run on it only where tuned, and no layer of {model_config.model} is. "
            "Run `lttune tune --dtype fp8` on this GPU, and name its cache in LTTUNE_CACHE"
        )
    form = model_config.quantization or dtype_name(model_config.dtype)
    return (
        f"it took no layer of {model_config.model} ({form}). It takes W8A8 linear layers, int8 or "
        "fp8, unless VLLM_DISABLED_KERNELS, --linear-backend or a warning above rules it out"
    )


def report(model: nn.Module, model_config: Any) -> None:
    layers = [
        m for m in model.modules() if isinstance(m, LinearBase) or hasattr(m, "lttune_product")
    ]
    offered = [layer.lttune_product for layer in layers if hasattr(layer, "lttune_product")]
    is_tuned = {p: p.is_tuned(dtype_name(model_config.dtype)) for p in dict.fromkeys(offered)}
    tuned = [product for product in offered if is_tuned[product]]
    running = [product for product in offered if not product.is_fp8 or is_tuned[product]]
    if not running:
        # A speculative decoder's small model is usually float, beside one that runs on lttune.
        if model_config.runner_type != "draft":
            say_it_is_off(_why_none(offered, model_config))
        return

    cache = os.environ.get(CACHE_VARIABLE)
    line = f"{len(running)} W8A8 linear layers run on lttune, of {len(layers)} in the model; "
    line += f"{len(tuned)} have tuned rows"
    line += f" in {cache}" if cache else f", as {CACHE_VARIABLE} is not set"
    if any(product.is_fp8 for product in running):
        line += f". Its fp8 layers take steps of up to {fp8.MOST_TOKENS} tokens"
    if cache and len(tuned) < len(offered):
        log.warning("%s. Run `lttune tune` for this model, on this GPU and with its --tp", line)
    else:
        log.info("%s", line)
