"""One of real vLLM's workers, as on an H100, with the CPU in its GPU's place."""

import pickle

import torch
import vllm.compilation.passes.pass_manager  # noqa: F401  # Later, it would want a GPU's library.
from vllm import _custom_ops, config, distributed, plugins
from vllm.model_executor.kernels import linear
from vllm.model_executor.model_loader import get_model
from vllm.model_executor.model_loader.base_loader import BaseModelLoader
from vllm.platforms import PlatformEnum, current_platform
from vllm.platforms.interface import DeviceCapability

from lttune.vllm import choosing
from tests.dry_gpu import H100, DryGpu

ATTENTION = "vllm.v1.attention.backends.triton_attn.TritonAttentionBackend"


def compilation(mode=0, **fields):
    """Without vLLM's compiled operators, which need a driver."""
    passes = config.PassConfig(fuse_allreduce_rms=False)
    graphs = {"cudagraph_mode": "NONE", "custom_ops": ["none"], "pass_config": passes}
    return config.CompilationConfig(mode=mode, **graphs, **fields)


class Worker:
    def __init__(self, monkeypatch, folder, rank=0, ranks=1):
        self._patch, self._place = monkeypatch, (ranks, rank, f"file://{folder}/ranks", rank)
        DryGpu(monkeypatch)
        choosing.decline.cache_clear()
        kernels = linear._POSSIBLE_FP8_KERNELS
        monkeypatch.setitem(kernels, PlatformEnum.CUDA, list(kernels[PlatformEnum.CUDA]))
        monkeypatch.setattr(BaseModelLoader, "load_model", BaseModelLoader.load_model)
        for name, value in {
            "_enum": PlatformEnum.CUDA,
            "get_attn_backend_cls": lambda *_, **__: ATTENTION,
            "get_device_name": lambda *_: H100.name,
            # Where this is true, the layers around ours look for vLLM's compiled operators.
            "is_cuda_alike": lambda: False,
        }.items():
            monkeypatch.setattr(current_platform, name, value)
        # These ask vLLM's compiled library, which does not load without a driver.
        for name in "cutlass_scaled_mm_supports_fp8", "cutlass_scaled_mm_supports_block_fp8":
            monkeypatch.setattr(_custom_ops, name, lambda _: True)

    def load_plugins(self, capability=(9, 0), **variables):
        found = staticmethod(lambda *_, **__: DeviceCapability(*capability))
        self._patch.setattr(type(current_platform), "get_device_capability", found)
        self._patch.setattr(plugins, "plugins_loaded", False)
        for name, value in variables.items():
            self._patch.setenv(name, value)
        plugins.load_general_plugins()

    def load(self, folder, flag=None, load_format="auto", runner="auto", parts=(), **variables):
        """`flag` is --quantization, and `parts` are more of the VllmConfig."""
        self.load_plugins(**variables)
        options = {"quantization": flag, "skip_tokenizer_init": True, "runner": runner}
        self.config = config.VllmConfig(
            model_config=config.ModelConfig(str(folder), **options),
            device_config=config.DeviceConfig("cpu"),
            load_config=config.LoadConfig(load_format=load_format),
            **{"compilation_config": compilation()} | dict(parts),
        )
        self.config.quant_config = pickle.loads(pickle.dumps(self.config.quant_config))
        parallel = self.config.parallel_config
        with config.set_current_vllm_config(self.config):
            if not distributed.model_parallel_is_initialized():
                distributed.init_distributed_environment(*self._place, "gloo")
                sizes = parallel.tensor_parallel_size, parallel.pipeline_parallel_size
                distributed.initialize_model_parallel(*sizes, backend="gloo")
            return get_model(vllm_config=self.config)

    def close(self):
        torch.set_default_dtype(torch.float32)  # vLLM leaves the model's after an error.
        distributed.destroy_model_parallel()
        distributed.destroy_distributed_environment()
