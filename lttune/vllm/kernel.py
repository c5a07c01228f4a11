"""lttune's linear kernels, as the classes that vLLM chooses from."""

from functools import cache
from typing import Any

from torch import Tensor, nn
from vllm import envs
from vllm.model_executor.kernels.linear import (
    _POSSIBLE_INT8_KERNELS,
    is_supported_and_can_implement_kernel,
)
from vllm.platforms import PlatformEnum

from lttune.core.layer import NO_PROLOGUE, Epilogue, Weight
from lttune.cuda import nvrtc
from lttune.cuda.driver import FIRST_ARCH_WITH_FUSED_KERNELS
from lttune.errors import ArgumentError, Error, SetupError
from lttune.torch.linear import linear
from lttune.vllm import fp8, log
from lttune.vllm.coverage import Product
from lttune.vllm.releases import CutlassFp8Kernel, Int8Kernel
from lttune.vllm.weights import Weights, prepared


@cache
def _decline(layers: str, cause: str) -> tuple[bool, str]:
    """vLLM asks for each layer, and one warning will do."""
    log.warning("lttune leaves %s to vLLM's own kernel: %s", layers, cause)
    return False, cause


def check_gpu(arch: int) -> None:
    if arch < FIRST_ARCH_WITH_FUSED_KERNELS:
        raise SetupError(f"the plug-in needs sm_{FIRST_ARCH_WITH_FUSED_KERNELS} or later")
    nvrtc.check_arch(arch)


class LttuneInt8Kernel(Int8Kernel):  # type: ignore[misc]  # vLLM is untyped here.
    """vLLM makes one for each layer."""

    _fallback: Any = None

    @classmethod
    def is_supported(cls, compute_capability: int | None = None) -> tuple[bool, str | None]:
        try:
            if compute_capability is not None:
                check_gpu(compute_capability)
        except Error as error:
            return _decline("int8 layers", str(error))
        return True, None

    @classmethod
    def can_implement(cls, c: Any) -> tuple[bool, str | None]:
        return True, None  # Any scheme will do. Sizes are known only once the weights are.

    def _next_choice(self) -> Any:
        for kernel in _POSSIBLE_INT8_KERNELS[PlatformEnum.CUDA]:
            fits, _ = is_supported_and_can_implement_kernel(kernel, self.config, None)
            if fits and kernel is not type(self):
                return kernel(self.config, self.layer_param_names)
        raise SetupError("none of vLLM's kernels can run it either; see VLLM_DISABLED_KERNELS")

    def process_weights_after_loading(self, layer: nn.Module) -> None:
        loaded, config = Weights(*self._get_layer_params(layer)), self.config
        try:
            scheme = config.is_static_input_scheme, config.input_symmetric
            weights = prepared(loaded, layer.logical_widths, *scheme)
        except ArgumentError as error:
            _decline("a layer", str(error))
            self._fallback = self._next_choice()
            self._fallback.process_weights_after_loading(layer)
            return
        for name, tensor in zip(self.layer_param_names, weights, strict=True):
            setattr(layer, name, None if tensor is None else nn.Parameter(tensor, False))
        n, k = weights.weight.shape
        layer.lttune_product = Product(k, n)

    def apply_weights(self, layer: nn.Module, x: Tensor, bias: Tensor | None = None) -> Tensor:
        if self._fallback is not None:
            return self._fallback.apply_weights(layer, x, bias)
        w, w_scale, x_scale, x_zero_point, w_sums = self._get_layer_params(layer)
        weight = Weight(w, w_scale, w_sums, x_scale, x_zero_point)
        return linear(x, weight, NO_PROLOGUE, Epilogue(bias))


class LttuneFp8Kernel(CutlassFp8Kernel):  # type: ignore[misc]
    """It keeps vLLM's weights, and its quantisation, which vLLM fuses with what comes before."""

    _is_taken = False

    @classmethod
    def is_supported(cls, compute_capability: int | None = None) -> tuple[bool, str | None]:
        if compute_capability not in (None, 90):
            return _decline("fp8 layers", "it runs them only on sm_90")
        if envs.VLLM_BATCH_INVARIANT:
            return _decline("fp8 layers", "VLLM_BATCH_INVARIANT is set, and its bits depend on M")
        return True, None

    def apply_scaled_mm(self, **given: Any) -> Tensor:
        if not self._is_taken:
            return super().apply_scaled_mm(**given)
        x, w = given["A"], given["B"].T
        y = fp8.scaled_mm(x, w, given["Bs"], given["As"], given["bias"], given["out_dtype"])
        return y.view(*given["output_shape"][:-1], w.shape[0])

    def process_weights_after_loading(self, layer: nn.Module) -> None:
        k, n = self._get_layer_params(layer)[0].shape
        super().process_weights_after_loading(layer)
        weight, scale, *_ = self._get_layer_params(layer)
        by_token = self.config.activation_quant_key.scale.group_shape.is_per_token()
        if weight.shape != (k, n):
            _decline("a layer", f"vLLM has padded its fp8 weight of K={k} and N={n}")
        elif by_token != (scale.numel() > 1):
            _decline("a layer", "its fp8 scales are not both for rows, or both for the tensor")
        else:
            self._is_taken, has_bias = True, getattr(layer, "bias", None) is not None
            layer.lttune_product = Product(k, n, "fp8", "row" if by_token else "tensor", has_bias)
