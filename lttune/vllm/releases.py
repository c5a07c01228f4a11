"""All that differs between the releases of vLLM that the plug-in supports."""

from typing import Any

from vllm.model_executor.kernels import linear


def _kernel(name: str, name_in_0_26: str) -> Any:
    return getattr(linear, name if hasattr(linear, name) else name_in_0_26)


Int8Kernel = _kernel("Int8LinearKernel", "Int8ScaledMMLinearKernel")
CutlassFp8Kernel = _kernel("CutlassFp8LinearKernel", "CutlassFP8ScaledMMLinearKernel")
