"""Building and running the C++ programs."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from lttune.core.resources import data_folder
from lttune.cuda.libraries import load_library
from tests.cuda import headers

HERE = Path(__file__).parent
EXAMPLE = HERE.parents[1] / "examples" / "with_cublaslt.cpp"
WARNINGS = "-Wall", "-Wextra", "-Wpedantic", "-Wshadow", "-Werror"


def run(*command, stdin=""):
    return subprocess.run(
        list(map(str, command)), input=stdin, capture_output=True, encoding="utf-8"
    )


def cuda_flags():
    libraries = [Path(load_library(name).path) for name in ("cublasLt", "cudart")]
    return [
        *(f"-isystem{folder}" for folder in headers.include_folders()),
        *libraries,
        *(f"-Wl,-rpath,{library.parent}" for library in libraries),
    ]


def build(source, folder, *flags):
    compiler = os.environ.get("CXX", "g++")
    if not shutil.which(compiler):
        pytest.skip(f"no C++ compiler: {compiler} was not found")
    program = folder / source.stem
    # The assertions turn a bad index or an empty optional into a crash.
    options = "-std=c++17", *WARNINGS, "-D_GLIBCXX_ASSERTIONS", f"-I{data_folder('cuda_src')}"
    result = run(compiler, *options, source, *flags, "-o", program)
    assert result.returncode == 0, result.stderr
    return program
