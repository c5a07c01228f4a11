"""What a machine needs for lttune to run in vLLM. Each check raises what the first call would."""

from lttune.cuda import nvrtc
from lttune.cuda.driver import FIRST_ARCH_WITH_FUSED_KERNELS
from lttune.cuda.lt import cublaslt
from lttune.errors import SetupError
from lttune.runtime.caches import cache_in_use, rows_of


def check_libraries() -> None:
    """This must not start CUDA, as vLLM may yet fork."""
    nvrtc.check_version()
    cublaslt.version()
    rows_of(cache_in_use(None))


def check_gpu() -> None:
    from vllm.platforms import current_platform

    if not (capability := current_platform.get_device_capability()):
        return
    if capability.to_int() < FIRST_ARCH_WITH_FUSED_KERNELS:
        raise SetupError(f"in vLLM, lttune needs sm_{FIRST_ARCH_WITH_FUSED_KERNELS} or later")
    nvrtc.check_arch(capability.to_int())
