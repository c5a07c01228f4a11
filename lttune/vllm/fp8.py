"""vLLM's fp8 product, on a tuned plan wherever that beats vLLM's own kernel."""

from functools import lru_cache

import torch
from torch import Tensor

from lttune.runtime.calls import gemm
from lttune.runtime.explaining import explain
from lttune.torch.operators import operator

# Beyond this, an engine's steps are no faster than on vLLM's own kernel.
MOST_TOKENS = 32


@lru_cache(maxsize=2**14)
def is_tuned(m: int, k: int, n: int, scales: str, bias: bool, out_dtype: torch.dtype) -> bool:
    form = {"dtype": "fp8", "scales": scales, "bias": bias, "out_dtype": out_dtype}
    return explain(m, k, n, op="gemm", **form).cached


def takes(
    x: Tensor,
    w: Tensor,
    w_scale: Tensor,
    x_scale: Tensor,
    bias: Tensor | None,
    out_dtype: torch.dtype,
) -> bool:
    """One scale for all tokens beside one for each channel, or the reverse, would cost a copy."""
    (m, k), n, counts = x.shape, len(w), (x_scale.numel(), w_scale.numel())
    scales = {(m, n): "row", (1, 1): "tensor"}.get(counts)
    return bool(
        scales and 0 < m <= MOST_TOKENS and is_tuned(m, k, n, scales, bias is not None, out_dtype)
    )


def _scaled_mm(
    x: Tensor,
    w: Tensor,
    w_scale: Tensor,
    x_scale: Tensor,
    bias: Tensor | None,
    out_dtype: torch.dtype,
) -> Tensor:
    out = x.new_empty((len(x), len(w)), dtype=out_dtype)
    if takes(x, w, w_scale, x_scale, bias, out_dtype):
        return gemm(x, w, w_scale=w_scale, x_scale=x_scale, bias=bias, out=out)
    torch.ops._C.cutlass_scaled_mm(out, x, w.T, x_scale, w_scale, bias)
    return out


# vLLM compiles a model once for all M, so the choice must lie inside an operator.
scaled_mm = operator(
    "vllm_fp8_scaled_mm",
    _scaled_mm,
    lambda x, w, *rest: x.new_empty((x.shape[0], w.shape[0]), dtype=rest[-1]),
)
