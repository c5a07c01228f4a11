from lttune.core.resources import data_folder
from tests.cpp.programs import build
from tests.preload.conftest import HERE


def test_our_numbers_and_structs_are_nvidias(tmp_path, include_flags):
    build(HERE / "abi.cpp", tmp_path, "-fsyntax-only", *include_flags)


def test_the_library_compiles_without_warnings_or_cuda_headers(tmp_path):
    build(data_folder("cuda_src") / "preload" / "preload.cpp", tmp_path, "-fsyntax-only")
