"""libcublasLt through ctypes: its constants, its structs and checked calls."""

import ctypes
from ctypes import POINTER, byref, c_char_p, c_int, c_int64, c_size_t, c_uint64, c_void_p
from enum import IntEnum
from functools import cache

from lttune.cuda.driver import Gpu
from lttune.cuda.libraries import load_library
from lttune.errors import CudaError


class Status(IntEnum):
    SUCCESS = 0
    NOT_INITIALIZED = 1
    ALLOC_FAILED = 3
    INVALID_VALUE = 7
    ARCH_MISMATCH = 8
    MAPPING_ERROR = 11
    EXECUTION_FAILED = 13
    INTERNAL_ERROR = 14
    NOT_SUPPORTED = 15


# The ways in which the library says "not this algorithm", as opposed to "something broke".
REFUSALS = frozenset({Status.INVALID_VALUE, Status.ARCH_MISMATCH, Status.NOT_SUPPORTED})


class DataType(IntEnum):
    R_32F = 0
    R_16F = 2
    R_8I = 3
    R_32I = 10
    R_16BF = 14
    R_8F_E4M3 = 28


class ComputeType(IntEnum):
    COMPUTE_32F = 68
    COMPUTE_32I = 72


class Transpose(IntEnum):
    OP_T = 1


class DescAttribute(IntEnum):
    TRANSA = 3
    EPILOGUE = 7
    BIAS_POINTER = 8
    A_SCALE_POINTER = 17
    B_SCALE_POINTER = 18
    BIAS_DATA_TYPE = 26
    A_SCALE_MODE = 31
    B_SCALE_MODE = 32


class EpilogueKind(IntEnum):
    BIAS = 4


class ScaleMode(IntEnum):
    OUTER_VEC_32F = 3


class Preference(IntEnum):
    MAX_WORKSPACE_BYTES = 1
    REDUCTION_SCHEME_MASK = 3
    MIN_ALIGNMENT_A_BYTES = 5
    MIN_ALIGNMENT_B_BYTES = 6
    MIN_ALIGNMENT_C_BYTES = 7
    MIN_ALIGNMENT_D_BYTES = 8


class Capability(IntEnum):
    SPLITK_SUPPORT = 0
    REDUCTION_SCHEME_MASK = 1
    CTA_SWIZZLING_SUPPORT = 2
    TILE_IDS = 6
    CUSTOM_OPTION_MAX = 7
    STAGES_IDS = 13
    MIN_ALIGNMENT_A_BYTES = 16
    MIN_ALIGNMENT_B_BYTES = 17
    MIN_ALIGNMENT_C_BYTES = 18
    MIN_ALIGNMENT_D_BYTES = 19


class Config(IntEnum):
    ID = 0
    TILE_ID = 1
    SPLITK_NUM = 2
    REDUCTION_SCHEME = 3
    CTA_SWIZZLING = 4
    CUSTOM_OPTION = 5
    STAGES_ID = 6
    INNER_SHAPE_ID = 7
    CLUSTER_SHAPE_ID = 8


class Reduction(IntEnum):
    INPLACE = 1
    COMPUTE_TYPE = 2
    OUTPUT_TYPE = 4


class Algo(ctypes.Structure):
    _fields_ = (("data", c_uint64 * 8),)


class HeuristicResult(ctypes.Structure):
    _fields_ = (
        ("algo", Algo),
        ("workspaceSize", c_size_t),
        ("state", c_int),
        ("wavesCount", ctypes.c_float),
        ("reserved", c_int * 4),
    )


_P = c_void_p
_SIGNATURES = {
    "cublasLtCreate": [_P],
    "cublasLtMatmulDescCreate": [_P, c_int, c_int],
    "cublasLtMatmulDescSetAttribute": [_P, c_int, _P, c_size_t],
    "cublasLtMatmulDescDestroy": [_P],
    "cublasLtMatrixLayoutCreate": [_P, c_int, c_uint64, c_uint64, c_int64],
    "cublasLtMatrixLayoutDestroy": [_P],
    "cublasLtMatmulPreferenceCreate": [_P],
    "cublasLtMatmulPreferenceSetAttribute": [_P, c_int, _P, c_size_t],
    "cublasLtMatmulPreferenceDestroy": [_P],
    "cublasLtMatmulAlgoGetIds": [_P, *[c_int] * 7, _P, _P],
    "cublasLtMatmulAlgoInit": [_P, *[c_int] * 7, _P],
    "cublasLtMatmulAlgoCapGetAttribute": [_P, c_int, _P, c_size_t, POINTER(c_size_t)],
    "cublasLtMatmulAlgoConfigSetAttribute": [_P, c_int, _P, c_size_t],
    "cublasLtMatmulAlgoConfigGetAttribute": [_P, c_int, _P, c_size_t, POINTER(c_size_t)],
    "cublasLtMatmulAlgoCheck": [_P] * 8,
    "cublasLtMatmulAlgoGetHeuristic": [*[_P] * 7, c_int, _P, _P],
    "cublasLtMatmul": [*[_P] * 14, c_size_t, _P],
}


@cache
def library() -> ctypes.CDLL:
    functions = load_library("cublasLt").functions
    for name, argument_types in _SIGNATURES.items():
        getattr(functions, name).argtypes = argument_types
    functions.cublasLtGetVersion.restype = c_size_t
    functions.cublasLtGetStatusName.restype = c_char_p
    return functions


def failure(function: str, status: int, about: object) -> CudaError:
    name = library().cublasLtGetStatusName(status).decode()
    return CudaError(f"{function} failed for {about}: {name}")


def call(function: str, *arguments: object, about: object) -> None:
    if status := getattr(library(), function)(*arguments):
        raise failure(function, status, about)


def attempt(function: str, *arguments: object, about: object) -> bool:
    """Like `call`, but a refusal is an answer and not an error."""
    status = getattr(library(), function)(*arguments)
    if status and status not in REFUSALS:
        raise failure(function, status, about)
    return not status


def create(function: str, *arguments: object, about: object) -> c_void_p:
    made = c_void_p()
    call(function, byref(made), *arguments, about=about)
    return made


@cache
def version() -> str:
    """Asked of the library itself: the process may hold another copy than the installed wheel."""
    number = library().cublasLtGetVersion()
    return f"{number // 10000}.{number // 100 % 100}.{number % 100}"


@cache
def handle(gpu: Gpu) -> c_void_p:
    with gpu.active():
        return create("cublasLtCreate", about=gpu.name)
