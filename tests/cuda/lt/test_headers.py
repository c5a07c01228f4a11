"""Our copies of NVIDIA's constants, structs and prototypes agree with the installed headers."""

import ctypes
import re
from enum import IntEnum
from importlib import metadata
from pathlib import Path

import pytest

from lttune.core import cublaslt_names
from lttune.cuda.libraries import load_library
from lttune.cuda.lt import algorithms, cublaslt
from tests.cuda import headers

PREFIXES = {
    "Status": "CUBLAS_STATUS_",
    "DataType": "CUDA_",
    "ComputeType": "CUBLAS_",
    "Transpose": "CUBLAS_",
    "DescAttribute": "CUBLASLT_MATMUL_DESC_",
    "EpilogueKind": "CUBLASLT_EPILOGUE_",
    "ScaleMode": "CUBLASLT_MATMUL_MATRIX_SCALE_",
    "Preference": "CUBLASLT_MATMUL_PREF_",
    "Capability": "CUBLASLT_ALGO_CAP_",
    "Config": "CUBLASLT_ALGO_CONFIG_",
    "Reduction": "CUBLASLT_REDUCTION_SCHEME_",
}
# The first releases that have them.
SINCE = {"A_SCALE_MODE": (12, 8), "B_SCALE_MODE": (12, 8), "OUTER_VEC_32F": (12, 9)}
ENUMS = [enum for enum in IntEnum.__subclasses__() if enum.__module__ == cublaslt.__name__]
STRUCTS = {
    "cublasLtMatmulAlgo_t": cublaslt.Algo,
    "cublasLtMatmulHeuristicResult_t": cublaslt.HeuristicResult,
}
PLAIN_TYPES = {
    "*": ctypes.c_void_p,
    "float": ctypes.c_float,
    "int": ctypes.c_int,
    "int64_t": ctypes.c_int64,
    "size_t": ctypes.c_size_t,
    "uint64_t": ctypes.c_uint64,
    **STRUCTS,
}


def c_type(name):
    if name in PLAIN_TYPES:
        return PLAIN_TYPES[name]
    if name == "cudaStream_t" or re.search(rf"typedef [\w ]+\*\s*{name};", headers.text()):
        return ctypes.c_void_p
    assert name == "cudaDataType_t" or re.search(
        rf"enum[^{{}}]*{{[^}}]*}}\s*{name}", headers.text()
    )
    return ctypes.c_int


def test_no_system_toolkit_hides_the_installed_wheels():
    wheels = [wheel for wheel in metadata.distributions() if wheel.name.startswith("nvidia-cublas")]
    if not wheels:
        pytest.skip("cuBLAS was not installed from a wheel")
    root = Path(wheels[0].locate_file("nvidia")).resolve()
    libraries = [Path(load_library(name).path) for name in ("cublasLt", "cudart")]
    for path in libraries + headers.include_folders():
        assert path.resolve().is_relative_to(root)


def test_the_headers_are_those_of_the_loaded_library():
    parts = [headers.constants()[f"CUBLAS_VER_{part}"] for part in ("MAJOR", "MINOR", "PATCH")]
    assert cublaslt.version() == ".".join(map(str, parts))


@pytest.mark.parametrize("enum", ENUMS)
def test_enum(enum):
    prefix, release = PREFIXES[enum.__name__], tuple(map(int, cublaslt.version().split(".")))
    for name, member in enum.__members__.items():
        expected = member.value if release >= SINCE.get(name, ()) else None
        assert headers.constants().get(prefix + name) == expected, name


@pytest.mark.parametrize("name", STRUCTS)
def test_struct(name):
    fields = [
        (field, c_type(kind) * int(length) if length else c_type(kind))
        for kind, field, length in headers.struct_fields(name)
    ]
    assert list(STRUCTS[name]._fields_) == fields


def test_struct_sizes():
    assert [ctypes.sizeof(struct) for struct in STRUCTS.values()] == [64, 96]


@pytest.mark.parametrize("function", cublaslt._SIGNATURES)
def test_prototype(function):
    ours = getattr(cublaslt.library(), function).argtypes
    plain = [ctypes.c_void_p if hasattr(kind, "contents") else kind for kind in ours]
    assert plain == [c_type(kind) for kind in headers.parameter_types(function)]


@pytest.mark.parametrize("field", algorithms._ATTRIBUTES)
def test_width_of_an_algorithms_attribute(field):
    attribute, kind = algorithms._ATTRIBUTES[field]
    documented = headers.documented_type(PREFIXES["Config"] + attribute.name)
    assert documented.endswith(f"int{8 * ctypes.sizeof(kind)}_t")


@pytest.mark.parametrize(
    ("table", "prefix"),
    [
        ("TILES", "CUBLASLT_MATMUL_TILE_"),
        ("STAGES", "CUBLASLT_MATMUL_STAGES_"),
        ("CLUSTER_SHAPES", "CUBLASLT_CLUSTER_SHAPE_"),
        ("INNER_SHAPES", "CUBLASLT_MATMUL_INNER_SHAPE_"),
    ],
)
def test_names(table, prefix):
    """Each release appends ids, so either side may go on where the other ends."""
    ours = getattr(cublaslt_names, table)
    theirs = {
        value: name.removeprefix(prefix)
        for name, value in headers.constants().items()
        if re.fullmatch(rf"{prefix}(\d|MMA)\w+", name)
    }
    shared = range(min(max(ours), max(theirs)) + 1)
    assert [ours.get(i) for i in shared] == [theirs.get(i) for i in shared]
