"""What this machine has of the things that lttune needs."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from importlib import import_module, metadata
from importlib.util import find_spec

from lttune.cuda import driver, functions, nvrtc, store
from lttune.cuda.checking.workbench import BUILD
from lttune.cuda.libraries import load_cupy, load_library
from lttune.cuda.lt import cublaslt
from lttune.errors import Error, SetupError


@dataclass(frozen=True)
class Finding:
    part: str
    ok: bool
    detail: str


def _gpus() -> str:
    gpus = map(driver.get_gpu, range(driver.gpu_count()))
    return "; ".join(f"{g.index}: {g.name}, sm_{g.arch}, {g.sm_count} SMs" for g in gpus)


def _library(name: str, version: Callable[[], str]) -> str:
    library = load_library(name)
    return f"{version()}, {library.path} ({library.found_via})"


def _nvrtc() -> str:
    nvrtc.check_version()
    return _library("nvrtc", nvrtc.version)


def _one_major() -> str:
    """Libraries of two majors can load side by side, and then fail in ways that name neither."""
    versions = {
        "cuBLASLt": cublaslt.version(),
        "NVRTC": nvrtc.version(),
        "cuda-bindings": metadata.version("cuda-bindings"),
    }
    majors = {name: version.partition(".")[0] for name, version in versions.items()}
    for installed in metadata.distributions():
        if found := re.fullmatch(r"cupy.cuda(\d+)x", installed.name or ""):
            majors[found[0]] = found[1]
    if find_spec("torch") and (version := import_module("torch").version.cuda):
        majors["PyTorch"] = version.partition(".")[0]
    if len(set(majors.values())) > 1:
        listed = ", ".join(f"{name} {major}" for name, major in majors.items())
        raise SetupError(
            f"libraries of two CUDA majors are mixed: {listed}. In a new environment, install "
            "the one extra, cu12 or cu13, that matches PyTorch's"
        )
    return f"all libraries are of CUDA {majors['NVRTC']}"


def _cupy() -> str:
    cupy = load_cupy()
    return f"{cupy.__version__}, {cupy.__path__[0]}"


def _kernels() -> str:
    needed, supported = nvrtc.version(), driver.driver_version()
    if int(needed.split(".")[0]) > int(supported.split(".")[0]):
        raise SetupError(
            f"the libraries are CUDA {needed}, but the driver stops at {supported}; "
            "update the driver, or install the cu12 extra in place of cu13"
        )
    functions.load(driver.current_gpu(), BUILD, "read_clock")
    return f"compile and load; kept in {store.kernel_folder()}"


def diagnose() -> Iterator[Finding]:
    """Check each part. The last checks need all the earlier ones, and are skipped without them."""

    def check(part: str, describe: Callable[[], str]) -> Finding:
        try:
            return Finding(part, True, describe())
        except Error as error:
            return Finding(part, False, str(error))

    findings = [check("driver", lambda: f"supports CUDA {driver.driver_version()}")]
    if findings[0].ok:
        findings.append(check("GPU", _gpus))
    findings.append(check("cuBLASLt", lambda: _library("cublasLt", cublaslt.version)))
    findings.append(check("NVRTC", _nvrtc))
    findings.append(check("CuPy", _cupy))
    if all(finding.ok for finding in findings[-3:]):
        findings.append(check("CUDA", _one_major))
    yield from findings
    if all(finding.ok for finding in findings):
        yield check("kernels", _kernels)
