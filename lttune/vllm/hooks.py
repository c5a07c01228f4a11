"""Where lttune changes vLLM: a model's layer methods, its loader, and the list of fp8 kernels."""

from collections.abc import Callable
from functools import wraps
from typing import Any

from vllm.model_executor.kernels.linear import _POSSIBLE_FP8_KERNELS
from vllm.model_executor.model_loader.base_loader import BaseModelLoader
from vllm.platforms import PlatformEnum

from lttune.errors import ArgumentError, Error
from lttune.vllm import FLAG, coverage, fusion, machine, say_it_is_off, tuning
from lttune.vllm.choosing import method_for
from lttune.vllm.fp8 import CutlassFp8Kernel, LttuneFp8Kernel

# These write into a layer's tensors directly, which a float layer does not have until it is loaded.
_SHARDED_FORMATS = ("sharded_state", "runai_streamer_sharded")


class Takeover:
    """It takes the place of one quantisation config's `get_quant_method`.

    With that config it travels to each of vLLM's workers, and hooks the loader there.
    """

    def __init__(self, config: Any, takes_fp8: bool, takes_floats: bool) -> None:
        self.__setstate__({"config": config, "takes": (takes_fp8, takes_floats)})
        config.get_quant_method = self

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.config, self.takes = state["config"], state["takes"]
        _hook_loader()

    def __call__(self, layer: Any, prefix: str) -> Any:
        return method_for(self.config, layer, prefix, *self.takes)


def install_plugin() -> None:
    if not _has_plugin():
        # The first kernel that fits is chosen, and `register_linear_kernel` can only append.
        kernels = _POSSIBLE_FP8_KERNELS[PlatformEnum.CUDA]
        kernels.insert(kernels.index(CutlassFp8Kernel), LttuneFp8Kernel)
        _hook_loader()


def _has_plugin() -> bool:
    return LttuneFp8Kernel in _POSSIBLE_FP8_KERNELS[PlatformEnum.CUDA]


def _hook_loader() -> None:
    """Only the loader sees a whole model, in every worker and at every start."""
    if not hasattr(load_model := BaseModelLoader.load_model, "is_lttunes"):

        @wraps(load_model)
        def load(self: Any, vllm_config: Any, model_config: Any, *a: Any, **k: Any) -> Any:
            def stock() -> Any:
                return load_model(self, vllm_config, model_config, *a, **k)

            is_on = _start(vllm_config, model_config)
            return _load(stock, vllm_config, model_config) if is_on else stock()

        load.is_lttunes = True  # type: ignore[attr-defined]
        BaseModelLoader.load_model = load


def _start(vllm_config: Any, model_config: Any) -> bool:
    """Whether lttune is to run. What stops the flag stops the server; the plug-in steps aside."""
    if model_config.quantization == FLAG:
        machine.check_libraries()
        machine.check_gpu()
        if (stored := vllm_config.load_config.load_format) in _SHARDED_FORMATS:
            raise ArgumentError(f"--quantization {FLAG} cannot run with --load-format {stored}")
        return True
    if not _has_plugin():
        return False
    try:
        machine.check_gpu()
    except Error as error:
        say_it_is_off(error)
        return False
    if (config := vllm_config.quant_config) and "get_quant_method" not in vars(config):
        Takeover(config, takes_fp8=False, takes_floats=False)
    return True


def _load(load_model: Callable[[], Any], vllm_config: Any, model_config: Any) -> Any:
    graph_pass = fusion.install(vllm_config.compilation_config)
    model = load_model()
    cache = tuning.tuned_cache(model, vllm_config, model_config)
    graph_pass.describe(model)
    coverage.report(model, vllm_config, model_config, cache)
    return model
