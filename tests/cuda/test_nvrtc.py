from concurrent.futures import ThreadPoolExecutor

import pytest

from lttune.cuda import nvrtc
from lttune.cuda.nvrtc import Build
from lttune.errors import CudaError, FileError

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
    return tmp_path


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
        cubins = set(pool.map(nvrtc.cubin, [BUILD] * 8, [80] * 8))
    assert cubins == {nvrtc.cubin(BUILD, 80)}
    assert len(list(kernel_folder.glob("*.cubin"))) == 1
    assert cubins.pop().startswith(b"\x7fELF")
    assert compilations == [(BUILD, 80)]


def test_another_macro_architecture_or_header_gives_another_kernel(sources):
    cubins = [
        nvrtc.cubin(BUILD, 80),
        nvrtc.cubin(BUILD, 90),
        nvrtc.cubin(Build.of("store", value=5), 80),
    ]
    (sources / "value.cuh").write_text("constexpr int kOffset = 2;")
    cubins.append(nvrtc.cubin(BUILD, 80))
    assert len(set(cubins)) == 4


def test_a_compile_error_comes_with_its_log_and_is_not_cached(kernel_folder):
    with pytest.raises(CudaError) as caught:
        nvrtc.cubin(Build.of("store", value="typo"), 80)
    summary, _, log = str(caught.value).partition("\n")
    assert summary.startswith("nvrtcCompileProgram failed for store.cu VALUE=typo on sm_80")
    assert 'store.cu(2): error: identifier "typo" is undefined' in log
    assert not list(kernel_folder.glob("*.cubin"))


def test_a_warning_reaches_the_log(sources):
    (sources / "value.cuh").write_text("constexpr int kOffset = 1; __device__ void f() { int i; }")
    assert 'variable "i" was declared but never referenced' in nvrtc.compile_build(BUILD, 80)[1]


def test_a_folder_that_cannot_be_made_names_the_remedy(sources, monkeypatch):
    monkeypatch.setenv("LTTUNE_KERNEL_DIR", str(sources / "store.cu" / "kernels"))
    with pytest.raises(FileError, match="set LTTUNE_KERNEL_DIR"):
        nvrtc.cubin(BUILD, 80)
