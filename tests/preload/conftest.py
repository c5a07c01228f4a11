import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from lttune.cache.entry import Origin, Role
from lttune.core.plan import KernelPlan, LtPlan
from lttune.cuda.libraries import load_library
from lttune.cuda.lt import cublaslt
from lttune.preload.library import library_path
from tests.cache.samples import H100, entry, write_cache
from tests.cpp.programs import build
from tests.cuda import headers

HERE = Path(__file__).parent
FP8 = "float8_e4m3fn"
# Each row is known by its tile.
FORMS = {
    1: ("int8", "int32", ""),
    2: ("bfloat16", "bfloat16", ""),
    3: ("bfloat16", "bfloat16", "bias"),
    4: ("float16", "float32", ""),
    5: (FP8, "bfloat16", ""),
    6: (FP8, "bfloat16", "row_scales"),
    7: (FP8, "float32", "row_scales_bias"),
}


@pytest.fixture(scope="package", autouse=True)
def kernel_folder(tmp_path_factory):
    """One for all these tests, so that the library is built once."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LTTUNE_KERNEL_DIR", str(tmp_path_factory.mktemp("kernels")))
        yield


@pytest.fixture(scope="package")
def cache(tmp_path_factory):
    """K tells the layers apart: 512 has every form, and 64 needs workspace."""
    here = replace(H100, cublaslt=cublaslt.version())
    rows = [entry(16, kind=("gemm", *form), plan=LtPlan(0, tile=t)) for t, form in FORMS.items()]
    rows += [entry(m, 64, plan=LtPlan(0, tile=8, split_k=2)) for m in (16, 128, 2**16)]
    rows += [entry(16, 96, plan=KernelPlan.of("decode"))]
    rows = [row._replace(origin=here) for row in rows]
    rows += [entry(16, 128, origin=replace(H100, cublaslt="11.0.0"))]
    rows += [entry(16, 160, origin=Origin(), role=Role.PADDLE)]
    return write_cache(tmp_path_factory.mktemp("preload") / "cache.csv", rows)


@pytest.fixture(scope="package")
def include_flags():
    return [f"-isystem{folder}" for folder in headers.include_folders()]


def _shared(source, folder, libraries, *flags):
    paths = [f"-Wl,-rpath,{library.parent}" for library in libraries]
    return build(
        source, folder, "-shared", "-fPIC", *flags, "-Wl,--no-as-needed", *libraries, *paths
    )


@pytest.fixture(scope="package")
def callers(tmp_path_factory, include_flags):
    """caller.cpp, linked to the real cuBLAS and to the dry GPU."""
    lt = Path(load_library("cublasLt").path)
    blas = lt.with_name(lt.name.replace("Lt", ""))
    major, folder = cublaslt.version().partition(".")[0], tmp_path_factory.mktemp("dry")
    (versions := folder / "versions.map").write_text(
        f"libcublasLt.so.{major} {{ cublasLt*; }}; libcublas.so.{major} {{ cublasGe*; }};"
    )
    flags = *include_flags, f"-Wl,--version-script={versions},-soname,libcuda.so.1"
    dry = _shared(HERE / "dry_gpu.cpp", folder, [lt], *flags).rename(folder / "libcuda.so.1")
    real = _shared(HERE / "caller.cpp", tmp_path_factory.mktemp("real"), [lt, blas], *include_flags)
    return SimpleNamespace(
        real=real, dry=_shared(HERE / "caller.cpp", folder, [dry], *include_flags)
    )


@pytest.fixture(scope="package")
def lttune_run(kernel_folder, cache):
    """The start of a command line. The library is built."""
    library_path()
    return [sys.executable, "-m", "lttune", "run", "--cache", cache, "--"]


@pytest.fixture(scope="package")
def make_calls(lttune_run, callers):
    """Give tests/preload/program.py these calls, and return what became of each."""

    def make(*calls, caller=callers.dry):
        done = subprocess.run(
            [*lttune_run, sys.executable, "-m", "tests.preload.program", caller],
            input=json.dumps(calls),
            cwd=HERE.parents[1],
            capture_output=True,
            text=True,
            timeout=60,
        )
        assert done.returncode == 0, done.stderr
        return [SimpleNamespace(**outcome) for outcome in json.loads(done.stdout)]

    return make
