"""What this machine has of the things that lttune needs."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from lttune.cuda import driver, functions, nvrtc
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
    return f"compile and load; kept in {nvrtc.kernel_folder()}"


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
    findings.append(check("NVRTC", lambda: _library("nvrtc", nvrtc.version)))
    findings.append(check("CuPy", _cupy))
    yield from findings
    if all(finding.ok for finding in findings):
        yield check("kernels", _kernels)
