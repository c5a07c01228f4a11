"""Where the plug-in changes vLLM: its lists of kernels, its compile cache and its model loader."""

from collections.abc import Callable
from functools import wraps
from importlib.metadata import version
from typing import Any

from vllm import envs
from vllm.model_executor.kernels.linear import _POSSIBLE_FP8_KERNELS, _POSSIBLE_INT8_KERNELS
from vllm.model_executor.model_loader.base_loader import BaseModelLoader
from vllm.platforms import PlatformEnum

from lttune.cuda import nvrtc
from lttune.vllm.coverage import report
from lttune.vllm.kernel import LttuneFp8Kernel, LttuneInt8Kernel
from lttune.vllm.releases import CutlassFp8Kernel


def _reporting(load_model: Callable[..., Any]) -> Callable[..., Any]:
    """Only the loader sees a model that never asks for our kernels.

    It also runs in every worker and at every start, which a compiled model's Python does not.
    """

    @wraps(load_model)
    def load_and_report(self: Any, vllm_config: Any, model_config: Any, *a: Any, **k: Any) -> Any:
        model = load_model(self, vllm_config, model_config, *a, **k)
        report(model, model_config)
        return model

    return load_and_report


def install() -> None:
    """Whatever can fail comes first, so that vLLM is changed wholly or not at all."""
    int8, fp8 = _POSSIBLE_INT8_KERNELS[PlatformEnum.CUDA], _POSSIBLE_FP8_KERNELS[PlatformEnum.CUDA]
    if LttuneInt8Kernel in int8:
        return
    if missing := LttuneInt8Kernel.__abstractmethods__:
        raise TypeError(f"its kernels must now have {', '.join(sorted(missing))}")
    before_cutlass, load_model = fp8.index(CutlassFp8Kernel), _reporting(BaseModelLoader.load_model)
    versions = f"{version('lttune')} {nvrtc.version()}"

    # vLLM keeps compiled models under a digest of these. One that was compiled without lttune
    # would read our weights as if they were CUTLASS's, and the other way round.
    envs.environment_variables["LTTUNE_PLUGIN"] = lambda: versions
    # The first kernel that fits is chosen, and `register_linear_kernel` can only append.
    int8.insert(0, LttuneInt8Kernel)
    fp8.insert(before_cutlass, LttuneFp8Kernel)
    BaseModelLoader.load_model = load_model
