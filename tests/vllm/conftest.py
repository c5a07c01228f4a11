import logging

import pytest

from benchmarks.runtimes.vllm_settings import LOOPBACK


@pytest.fixture(autouse=True)
def environment(monkeypatch):
    """The plug-in sets the last variable, which this undoes."""
    for name, value in (LOOPBACK | {"VLLM_RAY_EXTRA_ENV_VAR_PREFIXES_TO_COPY": ""}).items():
        monkeypatch.setenv(name, value)
    monkeypatch.delenv("LTTUNE_CACHE", raising=False)


@pytest.fixture
def said(monkeypatch, caplog):
    """The level and text of each line that the plug-in has logged."""
    caplog.set_level(logging.INFO, "vllm.lttune")
    log = logging.getLogger("vllm.lttune")
    monkeypatch.setattr(log, "handlers", [caplog.handler])
    monkeypatch.setattr(log, "propagate", False)
    return lambda: [(r.levelname, r.getMessage()) for r in caplog.records if r.name == log.name]


@pytest.fixture
def torch():
    import torch

    torch.manual_seed(0)
    return torch


@pytest.fixture
def plugin(monkeypatch):
    """vLLM as on an H100, with its plug-ins loaded as it loads them."""
    from vllm import _custom_ops, envs, plugins
    from vllm.model_executor.kernels import linear
    from vllm.model_executor.model_loader.base_loader import BaseModelLoader
    from vllm.platforms import PlatformEnum, current_platform
    from vllm.platforms.interface import DeviceCapability

    from lttune.vllm import kernel

    for kernels in linear._POSSIBLE_INT8_KERNELS, linear._POSSIBLE_FP8_KERNELS:
        monkeypatch.setitem(kernels, PlatformEnum.CUDA, list(kernels[PlatformEnum.CUDA]))
    monkeypatch.setattr(envs, "environment_variables", dict(envs.environment_variables))
    monkeypatch.setattr(BaseModelLoader, "load_model", BaseModelLoader.load_model)
    kernel._decline.cache_clear()

    monkeypatch.setattr(current_platform, "_enum", PlatformEnum.CUDA)
    # These ask vLLM's compiled library, which does not load without a driver.
    for name in "cutlass_scaled_mm_supports_fp8", "cutlass_scaled_mm_supports_block_fp8":
        monkeypatch.setattr(_custom_ops, name, lambda _: True)

    def load(capability=(9, 0), **variables):
        found = DeviceCapability(*capability)
        monkeypatch.setattr(
            type(current_platform), "get_device_capability", staticmethod(lambda *_, **__: found)
        )
        monkeypatch.setattr(plugins, "plugins_loaded", False)
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        plugins.load_general_plugins()

    return load
