"""What of the CUDA half works without a GPU, against the real libcublasLt."""

import ctypes
import os

import pytest

from lttune.core.plan import LtPlan
from lttune.cuda.lt import algorithms, cublaslt
from tests.cache.samples import FORMAT_1, entry, write_cache
from tests.cpp.programs import EXAMPLE, HERE, build, cuda_flags, run


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    flags = "-shared", "-fPIC", "-Wconversion", *cuda_flags()
    built = ctypes.CDLL(build(HERE / "fill.cpp", tmp_path_factory.mktemp("fill"), *flags))
    built.fill_from_cache.restype = built.is_version.restype = ctypes.c_bool
    return built


@pytest.fixture(scope="module")
def example(tmp_path_factory):
    return build(EXAMPLE, tmp_path_factory.mktemp("example"), *cuda_flags())


def test_python_reads_back_every_attribute_that_cpp_set(library, path):
    # The id stays 0: only cublasLtMatmulAlgoInit sets it, and that needs a GPU.
    algo = cublaslt.Algo()
    for plan in LtPlan(0, 1, 3, 15, -1, 2, 36, cluster_shape=11, inner_shape=4), LtPlan(0):
        path.unlink(missing_ok=True)
        write_cache(path, [entry(plan=plan)])
        assert library.fill_from_cache(ctypes.byref(algo), os.fsencode(path))
        assert algorithms.to_plan(algo) == plan


def test_the_version_is_written_as_in_the_cache(library):
    assert library.is_version(cublaslt.version().encode())


@pytest.mark.parametrize("arguments", [(1, 1024), (0, 8, 8), ("8x", 8, 8), (8, 8, 8, "--tuned")])
def test_the_example_refuses_a_wrong_call(example, arguments):
    result = run(example, FORMAT_1, *arguments)
    assert (result.returncode, result.stderr[:6]) == (2, "Usage:")


def test_the_example_names_a_missing_cache(example, path):
    result = run(example, path, 1, 1024, 2048)
    assert result.returncode == 1
    assert f"cannot read {path}" in result.stderr


def test_the_example_says_that_it_needs_a_gpu(example, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    result = run(example, FORMAT_1, 1, 1024, 2048)
    assert result.returncode == 1
    assert "GPU" in result.stderr
