"""Finding NVIDIA's libraries, and saying what to install when one is missing."""

import ctypes
import importlib
import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from lttune.errors import CudaError, SetupError

INSTALL_ADVICE = "in lttune's checkout, run: pip install '.[cu12]' (or '.[cu13]' for CUDA 13)"


@dataclass(frozen=True)
class Library:
    functions: ctypes.CDLL
    path: str
    found_via: str


@cache
def load_library(name: str) -> Library:
    """Load `cublasLt` or `nvrtc`. A copy that the process already holds is reused."""
    from cuda import pathfinder

    try:
        found = pathfinder.load_nvidia_dynamic_lib(name)
        return Library(ctypes.CDLL(found.abs_path), found.abs_path, found.found_via)
    except (OSError, RuntimeError) as error:
        raise SetupError(f"lib{name} was not found; {INSTALL_ADVICE}") from error


@cache
def cuda_headers() -> str:
    """The folder of cuda_fp16.h and its like."""
    from cuda import pathfinder

    if (folder := pathfinder.find_nvidia_header_directory("cudart")) is None:
        raise SetupError(f"CUDA's headers were not found; {INSTALL_ADVICE}")
    return str(folder)


@cache
def load_driver() -> ctypes.CDLL:
    try:
        return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError as error:
        raise SetupError(
            "no GPU: the NVIDIA driver was not found. Install it (in a container, pass "
            "`--gpus all`), or use `lttune tune --replay FILE`, which needs no GPU"
        ) from error


@cache
def bindings(name: str) -> Any:
    """`driver` or `nvrtc`, of NVIDIA's cuda-bindings."""
    try:
        return importlib.import_module(f"cuda.bindings.{name}")
    except ImportError as error:
        raise SetupError(f"cuda-bindings cannot be imported; {INSTALL_ADVICE}") from error


def _spare_cupy_the_home_folder() -> None:
    """CuPy makes a folder there as it is imported, and a container's home is often read-only."""
    try:
        folder = Path("~/.cupy/kernel_cache").expanduser()
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except (OSError, RuntimeError):  # The second is raised for a user who has no home.
        # It then uses no folder, but still needs the name of one that exists.
        os.environ.update(CUPY_CACHE_IN_MEMORY="1", CUPY_CACHE_DIR=os.sep)


@cache
def load_cupy() -> Any:
    if "cupy" not in sys.modules and "CUPY_CACHE_DIR" not in os.environ:
        _spare_cupy_the_home_folder()
    try:
        return importlib.import_module("cupy")
    except ImportError as error:
        raise SetupError(f"CuPy cannot be imported; {INSTALL_ADVICE}") from error
    except OSError as error:
        raise SetupError(f"CuPy cannot be imported: {error}. Check CUPY_CACHE_DIR") from error


@contextmanager
def cupy_errors(doing: object) -> Iterator[None]:
    """Raise CuPy's errors as ours."""
    cuda = load_cupy().cuda
    try:
        yield
    except (cuda.runtime.CUDARuntimeError, cuda.driver.CUDADriverError, MemoryError) as error:
        raise CudaError(f"{doing}: {error}") from error
