"""Find the fastest int8 GEMM for each of a model's shapes, cache it and run it.

The names in `__all__` and in `lttune.torch` are the public interface; other submodules are not.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from lttune.errors import Error

if TYPE_CHECKING:
    from lttune.cache.lookup import load
    from lttune.core.slicing import row_slices
    from lttune.paddle.compat import tune_cublaslt_gemm
    from lttune.runtime.caches import reload
    from lttune.runtime.calls import gather_gemm_scatter, gemm, gemm_dequant
    from lttune.runtime.explaining import explain
    from lttune.runtime.glue import norm_quantize, quantize, sum_choices
    from lttune.runtime.rules import Routing, Rulebook
    from lttune.runtime.user_kernels import Kernel
    from lttune.tuning.api import tune

__all__ = [
    "Error",
    "Kernel",
    "Routing",
    "Rulebook",
    "explain",
    "gather_gemm_scatter",
    "gemm",
    "gemm_dequant",
    "load",
    "norm_quantize",
    "quantize",
    "reload",
    "row_slices",
    "sum_choices",
    "tune",
    "tune_cublaslt_gemm",
]

# Imported on first use, so that a program which only reads a cache pays for nothing else.
_HOMES = {
    "Kernel": "lttune.runtime.user_kernels",
    "Routing": "lttune.runtime.rules",
    "Rulebook": "lttune.runtime.rules",
    "explain": "lttune.runtime.explaining",
    "gather_gemm_scatter": "lttune.runtime.calls",
    "gemm": "lttune.runtime.calls",
    "gemm_dequant": "lttune.runtime.calls",
    "load": "lttune.cache.lookup",
    "norm_quantize": "lttune.runtime.glue",
    "quantize": "lttune.runtime.glue",
    "reload": "lttune.runtime.caches",
    "row_slices": "lttune.core.slicing",
    "sum_choices": "lttune.runtime.glue",
    "tune": "lttune.tuning.api",
    "tune_cublaslt_gemm": "lttune.paddle.compat",
}


def __getattr__(name: str) -> Any:
    if name == "torch":
        return import_module("lttune.torch")
    if name not in _HOMES:
        raise AttributeError(f"module 'lttune' has no attribute {name!r}")
    globals()[name] = getattr(import_module(_HOMES[name]), name)
    return globals()[name]


def __dir__() -> list[str]:
    return __all__
