import gzip
import tracemalloc

import pytest

from lttune.core.problem import Shape
from lttune.errors import CacheWarning, FileError
from lttune.workloads import calls, cublaslt_log
from lttune.workloads.calls import Call
from lttune.workloads.shape_files import read_shapes

PREFIX = "[2025-01-01 00:00:00][cublasLt][7]"
FP8 = "8F_E4M3", "16BF"


def trace(m=8, k=64, n=32, *, types=("8I", "32I"), settings="", name="cublasLtMatmul"):
    inputs, output = (f"type=R_{name}" for name in types)
    result = f"[{output} rows={n} cols={m} ld={n}]"
    return (
        f"{PREFIX}[Trace][{name}] A=0X10 Adesc=[{inputs} rows={k} cols={n} ld={k}] "
        f"B=0X20 Bdesc=[{inputs} rows={k} cols={m} ld={k}] C=0X30 Cdesc={result} "
        f"D=0X30 Ddesc={result} computeDesc=[computeType=COMPUTE_32I scaleType=R_32I "
        f"transa=OP_T{settings}] algo=[algoId=21] workSpace=0X0 workSpaceSizeInBytes=0 "
        "beta=0 outOfPlace=0 stream=0X0\n"
    )


@pytest.fixture
def log(tmp_path):
    def write(text):
        (tmp_path / "run.log").write_text(text, encoding="latin-1")
        return tmp_path / "run.log"

    return write


@pytest.mark.parametrize("block_chars", [7, 1000, 2**20])
def test_calls_are_found_among_a_programs_output(log, monkeypatch, block_chars):
    monkeypatch.setattr(cublaslt_log, "BLOCK_CHARS", block_chars)
    noise = "K,N\n1,2\n" + "caf\xe9\0\n" * 100 + "." * 9000
    classic = trace(1, 16, 48, settings=" smCountTarget=132", name="cublasLtBIIMatmul")
    path = log(noise + trace() + noise + classic.replace("\n", "\r\n") + trace().strip())
    assert read_shapes(path) == [Shape(8, 64, 32), Shape(1, 16, 48)]
    assert read_shapes(path, [2]) == [Shape(2, 64, 32), Shape(2, 16, 48)]


def test_floats_keep_their_variant_and_dtype_chooses_among_them(log):
    rows = " aScalePointer=0x1 aScaleMode=OUTER_VEC_32F bScaleMode=OUTER_VEC_32F"
    path = log(trace() + trace(types=FP8) + trace(types=FP8, settings=rows))
    fp8 = [Shape(8, 64, 32, "float8_e4m3fn", "bfloat16", v) for v in ("", "row_scales")]
    assert read_shapes(path) == [Shape(8, 64, 32), *fp8]
    assert read_shapes(path, dtype="float8_e4m3fn") == fp8


def test_a_call_counts_once_and_keeps_its_dtype(log):
    api = f"{PREFIX}[Api][cublasLtMatmul] A=0X10 Adesc=0X1 B=0X20 Bdesc=0X2\n"
    call = trace(types=("16F", "16F"), settings=" epilogue=EPILOGUE_BIAS biasPointer=0x40")
    assert list(cublaslt_log.log_calls(log((api + call) * 3 + api))) == [
        Call(8, 64, 32, "float16", "float16", extras=("bias",), count=3)
    ]


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        (trace(types=("32F", "32F")), "dtype float32 to float32"),
        (trace(types=FP8, settings=" aScaleMode=OUTER_VEC_32F"), "a scale for each row of one"),
        (trace(types=FP8, settings=" fastAccumulationMode=1"), "fastAccumulationMode"),
        (trace(types=FP8, settings=" epilogue=EPILOGUE_BIAS biasDataType=R_32F"), "a float32 bias"),
        (trace(types=("8I", "8I")), "dtype int8 to int8"),
        (trace(n=64).replace(" transa=OP_T", ""), "layout NN"),
        (trace(m=64, settings=" transb=OP_T"), "layout TT"),
        (trace().replace("ld=64", "ld=64 order=ORDER_COL32"), "layout TN ORDER_COL32"),
        (trace().replace("ld=32", "ld=32 batchCount=4"), "batches"),
        (trace().replace("ld=64", "ld=128", 1), "padded leading dimensions"),
        (trace().replace("ld=32", "ld=48"), "padded leading dimensions"),
        (trace(settings=" epilogue=EPILOGUE_RELU"), "relu"),
        (trace(settings=" aScalePointer=0x50 future=[x=1]"), "aScale and future="),
        (trace().replace("beta=0", "beta=0.5"), "nonzero beta"),
        (trace(settings=" pointerMode=POINTER_MODE_DEVICE_VECTOR"), "pointerMode"),
        (trace(k=2**17), "sizes outside the limits"),
        (trace(m=0), "sizes outside the limits"),
        (trace()[:200], "a damaged line"),
        (trace().replace("cols=32", "cols=3"), "a damaged line"),
    ],
    ids=lambda value: value[:30],
)
def test_other_calls_are_counted_by_reason(log, line, reason):
    with pytest.warns(CacheWarning, match=f"left out 2 of 3 calls.*: 2 with {reason}"):
        assert read_shapes(log(line + trace(m=5) + line)) == [Shape(5, 64, 32)]
    with pytest.raises(FileError, match=f"no call that can be tuned as it ran: 1 with {reason}"):
        read_shapes(log(line))


@pytest.mark.parametrize("settings", ["", " pointerMode=POINTER_MODE_DEVICE"])
def test_a_beta_that_the_log_hides_is_taken_for_zero_with_a_warning(log, settings):
    path = log(trace(settings=settings).replace("beta=0", "beta=?") + trace(m=5))
    with pytest.warns(CacheWarning, match="does not show beta for 1 of 2 calls"):
        assert read_shapes(path) == [Shape(8, 64, 32), Shape(5, 64, 32)]


def test_a_log_of_level_one_names_the_level_to_use(log):
    with pytest.raises(FileError, match="CUBLASLT_LOG_LEVEL=2"):
        read_shapes(log(f"{PREFIX}[Error][cublasLtMatmul] Unsupported\n"))


def test_too_many_shapes_are_refused(log, monkeypatch):
    monkeypatch.setattr(calls, "MAX_SHAPES", 1)
    with pytest.raises(FileError, match="over 1 shapes"):
        read_shapes(log(trace(m=1) + trace(m=2)))


def test_a_compressed_log_is_read_unless_cut_short(tmp_path, monkeypatch):
    monkeypatch.setattr(cublaslt_log, "BLOCK_CHARS", 1000)
    path, data = tmp_path / "run.log.gz", gzip.compress(trace().encode() * 100)
    path.write_bytes(data)
    assert read_shapes(path) == [Shape(8, 64, 32)]
    path.write_bytes(data[:-9])
    with pytest.raises(FileError, match="ended before"):
        read_shapes(path)


def test_memory_does_not_grow_with_the_log(log, monkeypatch):
    monkeypatch.setattr(cublaslt_log, "BLOCK_CHARS", 2**14)
    path = log(trace() * 5000 + "." * 2**21 + trace())
    tracemalloc.start()
    try:
        assert read_shapes(path) == [Shape(8, 64, 32)]
        assert tracemalloc.get_traced_memory()[1] < 2**19
    finally:
        tracemalloc.stop()
