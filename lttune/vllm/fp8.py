"""The plug-in's fp8 kernel: a tuned plan wherever that beats vLLM's own."""

from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, nn
from vllm import envs
from vllm.model_executor.kernels import linear as kernels
from vllm.platforms import current_platform

from lttune.runtime.calls import gemm
from lttune.runtime.explaining import explain
from lttune.torch.operators import operator
from lttune.vllm.choosing import decline
from lttune.vllm.products import MOST_FP8_TOKENS, Product

# The second is its name in vLLM 0.26.
CutlassFp8Kernel = (
    getattr(kernels, "CutlassFp8LinearKernel", None) or kernels.CutlassFP8ScaledMMLinearKernel
)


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
        scales
        and 0 < m <= MOST_FP8_TOKENS
        and is_tuned(m, k, n, scales, bias is not None, out_dtype)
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


class LttuneFp8Kernel(CutlassFp8Kernel):  # type: ignore[misc, valid-type]  # vLLM is untyped here.
    """It keeps vLLM's weights, and its quantisation, which vLLM fuses with what comes before."""

    _is_taken = False

    def apply_scaled_mm(self, **given: Any) -> Tensor:
        if not self._is_taken:
            return super().apply_scaled_mm(**given)
        x, w = given["A"], given["B"].T
        y = scaled_mm(x, w, given["Bs"], given["As"], given["bias"], given["out_dtype"])
        return y.view(*given["output_shape"][:-1], w.shape[0])

    def process_weights_after_loading(self, layer: nn.Module) -> None:
        k, n = self._get_layer_params(layer)[0].shape
        super().process_weights_after_loading(layer)
        weight, scale, *_ = self._get_layer_params(layer)
        by_token = self.config.activation_quant_key.scale.group_shape.is_per_token()
        if not current_platform.is_device_capability(90):
            decline("fp8 layers", "it runs them only on sm_90")
        elif envs.VLLM_BATCH_INVARIANT:
            decline("fp8 layers", "VLLM_BATCH_INVARIANT is set, and its bits depend on M")
        elif weight.shape != (k, n):
            decline("a layer", f"vLLM has padded its fp8 weight of K={k} and N={n}")
        elif by_token != (scale.numel() > 1):
            decline("a layer", "its fp8 scales are not both for rows, or both for the tensor")
        else:
            self._is_taken, has_bias = True, getattr(layer, "bias", None) is not None
            scales = "row" if by_token else "tensor"
            layer.lttune_products = [Product(k, n, "fp8", scales, has_bias)]
