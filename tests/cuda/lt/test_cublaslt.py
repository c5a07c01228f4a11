"""The real libcublasLt, as far as it works without a GPU."""

from ctypes import byref, c_int64, c_size_t, sizeof

import pytest

import lttune
from lttune.core.call import Call
from lttune.cuda.libraries import load_library
from lttune.cuda.lt import cublaslt
from lttune.cuda.lt.cublaslt import DataType, DescAttribute, Status
from lttune.cuda.lt.matmul import Descriptors
from lttune.errors import CudaError, SetupError
from tests.cuda.headers import constants

CALL = Call(m=3, k=64, n=40, x_stride=80, w_stride=96, out_stride=48)


def attribute(kind, descriptor, name):
    value = c_int64()
    size_bytes = 4 if name.endswith(("TYPE", "TRANSA", "TRANSB")) else sizeof(value)
    arguments = constants()[name], byref(value), c_size_t(size_bytes), byref(c_size_t())
    cublaslt.call(f"{kind}GetAttribute", descriptor, *arguments, about=name)
    return value.value


def test_layouts_are_the_column_major_transposes():
    descriptors = Descriptors(CALL)
    layouts = [
        [
            attribute("cublasLtMatrixLayout", layout, f"CUBLASLT_MATRIX_LAYOUT_{name}")
            for name in ("TYPE", "ROWS", "COLS", "LD")
        ]
        for layout in descriptors.all[1:]
    ]
    w, x, y = [DataType.R_8I, 64, 40, 96], [DataType.R_8I, 64, 3, 80], [DataType.R_32I, 40, 3, 48]
    assert layouts == [w, x, y, y]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("TRANSA", "CUBLAS_OP_T"),
        ("TRANSB", "CUBLAS_OP_N"),
        ("COMPUTE_TYPE", "CUBLAS_COMPUTE_32I"),
        ("SCALE_TYPE", "CUDA_R_32I"),
    ],
)
def test_the_operation_transposes_the_weights_and_sums_in_int32(name, expected):
    descriptors = Descriptors(CALL)
    found = attribute("cublasLtMatmulDesc", descriptors.all[0], f"CUBLASLT_MATMUL_DESC_{name}")
    assert found == constants()[expected]


def test_a_bad_status_names_the_call_and_the_problem(monkeypatch):
    descriptors, function = Descriptors(CALL), "cublasLtMatmulDescSetAttribute"
    wrong_size = descriptors.all[0], DescAttribute.TRANSA, byref(c_int64()), 1
    message = f"^{function} failed for M=3 K=64 N=40: CUBLAS_STATUS_INVALID_VALUE$"
    with pytest.raises(lttune.Error, match=message):
        cublaslt.call(function, *wrong_size, about=CALL)

    # An attempt takes a refusal for an answer, but no other status.
    assert cublaslt.attempt(function, *wrong_size, about=CALL) is False
    monkeypatch.setattr(cublaslt, "REFUSALS", {Status.NOT_SUPPORTED})
    with pytest.raises(CudaError, match=message):
        cublaslt.attempt(function, *wrong_size, about=CALL)


@pytest.mark.parametrize("status", Status, ids=lambda status: status.name)
def test_the_library_knows_each_status_by_our_name(status):
    assert str(cublaslt.failure("call", status, "this")).endswith(f"CUBLAS_STATUS_{status.name}")


def test_a_missing_library_says_what_to_install(monkeypatch):
    from cuda import pathfinder

    def not_found(name):
        raise pathfinder.DynamicLibNotFoundError(name)

    monkeypatch.setattr(pathfinder, "load_nvidia_dynamic_lib", not_found)
    with pytest.raises(SetupError, match=r"libcublasLt was not found.*pip install.*cu12"):
        load_library.__wrapped__("cublasLt")
