"""All of lttune's contact with vLLM's internals."""

import os
from functools import cache
from importlib.metadata import version
from typing import Any

from torch import Tensor, nn
from vllm import envs
from vllm.model_executor.kernels.linear import (
    _POSSIBLE_FP8_KERNELS,
    _POSSIBLE_INT8_KERNELS,
    CutlassFP8ScaledMMLinearKernel,
    Int8ScaledMMLinearKernel,
    choose_scaled_mm_linear_kernel,
)
from vllm.platforms import PlatformEnum

from lttune.cuda import nvrtc
from lttune.cuda.driver import FIRST_ARCH_WITH_FUSED_KERNELS
from lttune.errors import ArgumentError, Error
from lttune.torch.linear import int8_linear
from lttune.vllm import fp8, log
from lttune.vllm.weights import Weights, prepared

_warn_once, _say_once = cache(log.warning), cache(log.info)


class LttuneInt8Kernel(Int8ScaledMMLinearKernel):  # type: ignore[misc]  # vLLM is untyped here.
    """vLLM makes one for each layer."""

    _fallback: Any = None

    @classmethod
    def is_supported(cls, compute_capability: int | None = None) -> tuple[bool, str | None]:
        try:
            if compute_capability is not None:
                if compute_capability < FIRST_ARCH_WITH_FUSED_KERNELS:
                    raise Error(f"its kernels need sm_{FIRST_ARCH_WITH_FUSED_KERNELS} or later")
                nvrtc.check_arch(compute_capability)
        except Error as error:
            _warn_once("lttune is off, and vLLM's own kernels run: %s", str(error))
            return False, str(error)
        return True, None

    @classmethod
    def can_implement(cls, c: Any) -> tuple[bool, str | None]:
        return True, None  # Any scheme will do. Sizes are known only once the weights are.

    def process_weights_after_loading(self, layer: nn.Module) -> None:
        loaded, config = Weights(*self._get_layer_params(layer)), self.config
        try:
            scheme = config.is_static_input_scheme, config.input_symmetric
            weights = prepared(loaded, layer.logical_widths, *scheme)
        except ArgumentError as error:
            _warn_once("lttune leaves a layer to vLLM's own kernel, as %s", str(error))
            others = [k for k in _POSSIBLE_INT8_KERNELS[PlatformEnum.CUDA] if k is not type(self)]
            kernel = choose_scaled_mm_linear_kernel(config, {PlatformEnum.CUDA: others})
            self._fallback = kernel(config, self.layer_param_names)
            self._fallback.process_weights_after_loading(layer)
            return
        for name, tensor in zip(self.layer_param_names, weights, strict=True):
            setattr(layer, name, None if tensor is None else nn.Parameter(tensor, False))
        plans = os.environ.get("LTTUNE_CACHE") or "none, so default plans"
        _say_once("W8A8 linear layers run on lttune. Cache: %s", plans)

    def apply_weights(self, layer: nn.Module, x: Tensor, bias: Tensor | None = None) -> Tensor:
        if self._fallback is not None:
            return self._fallback.apply_weights(layer, x, bias)
        weight, scale, *activations = self._get_layer_params(layer)
        return int8_linear(x, weight, scale, bias, "", *activations)


class LttuneFp8Kernel(CutlassFP8ScaledMMLinearKernel):  # type: ignore[misc]
    """It keeps vLLM's weights, and its quantisation, which vLLM fuses with what comes before."""

    @classmethod
    def is_supported(cls, compute_capability: int | None = None) -> tuple[bool, str | None]:
        return compute_capability in (None, 90), "needs sm_90"

    def apply_scaled_mm(self, **given: Any) -> Tensor:
        x, w, n = given["A"], given["B"].T, self.logical_output_size
        if w.shape != (n, x.shape[1]):  # vLLM has padded it.
            return super().apply_scaled_mm(**given)
        y = fp8.scaled_mm(x, w, given["Bs"], given["As"], given["bias"], given["out_dtype"])
        return y.view(*given["output_shape"][:-1], n)

    def process_weights_after_loading(self, layer: nn.Module) -> None:
        super().process_weights_after_loading(layer)
        _say_once("fp8 linear layers run on lttune up to %d tokens, where tuned", fp8.MOST_TOKENS)


def install() -> None:
    kernels = _POSSIBLE_INT8_KERNELS[PlatformEnum.CUDA]
    if missing := LttuneInt8Kernel.__abstractmethods__:
        raise TypeError(f"its kernels must now have {', '.join(sorted(missing))}")
    # vLLM keeps compiled models under a digest of these. One that was compiled without lttune
    # would read our weights as if they were CUTLASS's, and the other way round.
    envs.environment_variables["LTTUNE_PLUGIN"] = lambda: f"{version('lttune')} {nvrtc.version()}"
    # The first kernel that fits is chosen, and `register_linear_kernel` can only append.
    if LttuneInt8Kernel not in kernels:
        kernels.insert(0, LttuneInt8Kernel)
    if LttuneFp8Kernel not in (others := _POSSIBLE_FP8_KERNELS[PlatformEnum.CUDA]):
        others.insert(others.index(CutlassFP8ScaledMMLinearKernel), LttuneFp8Kernel)
