import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from lttune.cuda import compiling, driver, nvrtc
from lttune.cuda.nvrtc import Build
from lttune.errors import CudaError, SetupError
from tests.dry_gpu import A100, H100

SOURCE = """#include "value.cuh"
extern "C" __global__ void store(int* out) { *out = VALUE + kOffset; }
"""
BUILD = Build.of("store", value=1)


@pytest.fixture(autouse=True)
def sources(tmp_path, monkeypatch):
    """A tiny kernel in place of cuda_src/."""
    (tmp_path / "store.cu").write_text(SOURCE)
    (tmp_path / "value.cuh").write_text("constexpr int kOffset = 1;")
    monkeypatch.setattr(nvrtc, "data_folder", lambda _: tmp_path)
    monkeypatch.setattr(nvrtc, "_sources_digest", nvrtc._sources_digest.__wrapped__)
    monkeypatch.setattr(nvrtc, "file_name", nvrtc.file_name.__wrapped__)
    return tmp_path


def cubin(build=BUILD, gpu=A100):
    """As a new process would get it: a copy of the GPU has nothing in memory."""
    return compiling.cubin(replace(gpu), build)


@pytest.fixture
def compilations(monkeypatch):
    seen, compile_build = [], nvrtc.compile_build

    def noting(build, arch):
        seen.append((build, arch))
        return compile_build(build, arch)

    monkeypatch.setattr(nvrtc, "compile_build", noting)
    return seen


def test_a_kernel_is_compiled_once_however_many_ask(compilations, kernel_folder):
    with ThreadPoolExecutor(4) as pool:
        cubins = set(pool.map(cubin, [BUILD] * 8))
    assert cubins == {cubin()}
    assert len(list(kernel_folder.glob("*.cubin"))) == 1
    assert cubins.pop().startswith(b"\x7fELF")
    assert compilations == [(BUILD, 80)]


def test_another_macro_architecture_or_header_gives_another_kernel(sources):
    cubins = [
        cubin(),
        cubin(gpu=H100),
        cubin(Build.of("store", value=5)),
    ]
    (sources / "value.cuh").write_text("constexpr int kOffset = 2;")
    cubins.append(cubin())
    assert len(set(cubins)) == 4


def test_a_compile_error_comes_with_its_log_and_is_not_cached(kernel_folder):
    with pytest.raises(CudaError) as caught:
        cubin(Build.of("store", value="typo"))
    summary, _, log = str(caught.value).partition("\n")
    assert summary.startswith("nvrtcCompileProgram failed for store.cu VALUE=typo on sm_80")
    assert 'store.cu(2): error: identifier "typo" is undefined' in log
    assert not list(kernel_folder.glob("*.cubin"))


def test_a_warning_reaches_the_log(sources):
    (sources / "value.cuh").write_text("constexpr int kOffset = 1; __device__ void f() { int i; }")
    assert 'variable "i" was declared but never referenced' in nvrtc.compile_build(BUILD, 80)[1]


def test_a_folder_that_cannot_be_made_costs_one_warning(sources, monkeypatch):
    monkeypatch.setenv("LTTUNE_KERNEL_DIR", str(sources / "store.cu" / "kernels"))
    with pytest.warns(RuntimeWarning, match="set LTTUNE_KERNEL_DIR") as caught:
        assert cubin()[:4] == cubin(gpu=H100)[:4] == b"\x7fELF"
    assert len(caught) == 1


@pytest.mark.parametrize("damage", [lambda b: b[:-100], lambda b: b"", lambda b: b"?" + b[1:]])
def test_a_damaged_file_is_compiled_again(kernel_folder, compilations, damage):
    whole = cubin()
    (path,) = kernel_folder.glob("*.cubin")
    path.write_bytes(damage(path.read_bytes()))
    assert (cubin(), cubin(), len(compilations)) == (whole, whole, 2)


def test_an_old_nvrtc_and_an_unknown_architecture_are_named(monkeypatch):
    with pytest.raises(SetupError, match="cannot compile for sm_990"):
        nvrtc.compile_build(BUILD, 990)
    monkeypatch.setattr(nvrtc, "version", lambda: "12.4")
    with pytest.raises(SetupError, match=r"NVRTC is 12\.4, and lttune needs 12\.6"):
        nvrtc.compile_build(BUILD, 80)


def test_a_gpu_that_passes_for_an_older_one_still_gets_its_own_machine_code(compilations):
    gpu = driver.passing_for(H100, "sm_89")
    assert (gpu.name, gpu.arch, gpu.shared_bytes) == (f"{H100.name} as sm_89", 89, 99 * 1024)
    cubin(gpu=gpu)
    assert compilations == [(Build("store", (("VALUE", 1), ("LTTUNE_ARCH", 89))), 90)]
    assert driver.passing_for(H100, " SM_90") is H100
    with pytest.raises(SetupError, match="must be sm_75 or sm_80 on A100, not 'sm_90'"):
        driver.passing_for(A100, "sm_90")


def test_the_background_compiles_once_and_leaves_its_errors_to_the_caller(compilations):
    gpu, wrong = replace(A100), Build.of("store", value="typo")
    assert not compiling.is_ready(gpu, BUILD)
    compiling.start(gpu, [BUILD, BUILD, wrong])
    for thread in threading.enumerate():
        if thread.name == "lttune-compile":
            thread.join()
    assert sorted(map(str, compilations)) == sorted(map(str, [(BUILD, 80), (wrong, 80)]))
    assert compiling.is_ready(replace(A100), BUILD)
    assert compiling.is_ready(gpu, wrong)
    with pytest.raises(CudaError, match="typo"):
        compiling.cubin(gpu, wrong)


FORK_AND_EXIT = """
import os, sys
from lttune.cuda import compiling
from lttune.cuda.nvrtc import Build
from tests.dry_gpu import A100

compiling.start(A100, [Build.of("gather/route", unused=i) for i in range(200)])
if child := os.fork():
    sys.exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
"""


def test_a_fork_and_an_exit_neither_hang_nor_wait_for_the_queue(kernel_folder):
    subprocess.run([sys.executable, "-c", FORK_AND_EXIT], check=True, timeout=60)
    assert len(list(kernel_folder.glob("*.cubin"))) < 200
