"""The calls in a log written under CUBLASLT_LOG_LEVEL, among whatever else a program printed."""

import gzip
import re
import zlib
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

from lttune.errors import FileError, file_errors
from lttune.workloads.calls import Call, Unreadable, input_dtype

BLOCK_CHARS = 2**20
# Several times the longest record that the library writes.
MAX_RECORD_CHARS = 2**12

_MARK = "[cublasLt]["
_RECORD = re.compile(r"\d+\]\[\w+\]\[")
# Each call has one Trace record; the Api records of level 5 repeat it. Calls through classic
# cuBLAS have names such as cublasLtTSTMatmul. The rest is optional so that damage is counted.
_TRACE = re.compile(
    r"\d+\]\[Trace\]\[cublasLt\w*Matmul\](?:"
    + "".join(rf" {name}=\w+ {name}desc=\[([^]\n]*)\]" for name in "ABCD")
    + r" computeDesc=\[(.*?)\] algo=\[[^]\n]*\] workSpace=\w+ \w+=\d+ beta=(\S+) )?"
)
_FIELD = re.compile(r"(\w+)=(\S+)")

_DTYPES = {
    "R_8I": "int8",
    "R_32I": "int32",
    "R_16F": "float16",
    "R_16BF": "bfloat16",
    "R_32F": "float32",
    "R_64F": "float64",
    "R_8F_E4M3": "float8_e4m3fn",
    "R_8F_E5M2": "float8_e5m2",
    "R_4F_E2M1": "float4_e2m1fn",
}
# The log omits settings at their default, so any other that appears, known or not, is an extra.
# Classic cuBLAS always sets smCountTarget, and a bias counts only where the epilogue uses it.
_NO_EXTRA = {"transa", "transb", "scaleType", "smCountTarget", "biasPointer", "biasDataType"}
_USUAL_COMPUTE_TYPES = {"COMPUTE_32I", "COMPUTE_32F"}


def is_log(path: Path) -> bool:
    """Whether a record stands anywhere in the file: a program may print much before the first."""
    # Looking into a pipe would use it up. An unreadable file is the next reader's to report.
    with suppress(OSError, FileError):
        return path.is_file() and any(any(map(_RECORD.match, block)) for block in _blocks(path))
    return False


def log_calls(path: Path) -> Iterator[Call | Unreadable]:
    """The calls of a log that a user recorded, perhaps at too low a level."""
    calls = traced_calls(path)
    if (first := next(calls, None)) is None:
        raise FileError(
            f"{path} is a cuBLASLt log without matmul calls; record it with CUBLASLT_LOG_LEVEL=2"
        )
    yield first
    yield from calls


def traced_calls(path: Path) -> Iterator[Call | Unreadable]:
    """Stream the calls. Equal ones that stand close together come as one, with their count."""
    for records in _blocks(path):
        traces = (_TRACE.match(record, 0, MAX_RECORD_CHARS) for record in records)
        for fields, count in Counter(trace.groups("") for trace in traces if trace).items():
            try:
                yield replace(_call(*fields), count=count)
            except (KeyError, ValueError):
                yield Unreadable(count)


def _blocks(path: Path) -> Iterator[list[str]]:
    """The text after each mark. Lines will not do: a program's may be endless, or unfinished."""
    opener = gzip.open if path.suffix == ".gz" else open
    tail = ""
    with file_errors("read", path), opener(path, "rt", encoding="utf-8", errors="replace") as file:
        try:
            while block := file.read(BLOCK_CHARS):
                *records, tail = (tail + block).split(_MARK)
                yield records
                if len(tail) > MAX_RECORD_CHARS + len(_MARK):
                    # Its start may be a record, and its end the start of the next mark.
                    tail = tail[:MAX_RECORD_CHARS] + tail[-len(_MARK) :]
        except (EOFError, zlib.error) as error:
            raise FileError(f"cannot read {path}: {error}") from None
    yield [tail]


@lru_cache(maxsize=2**12)
def _call(a_text: str, b_text: str, c_text: str, d_text: str, settings: str, beta: str) -> Call:
    """Raises KeyError or ValueError if a field is missing or makes no sense."""
    a, b, c, d, operation = (
        dict(_FIELD.findall(text)) for text in (a_text, b_text, c_text, d_text, settings)
    )
    transa, transb = (operation.get(name, "N").removeprefix("OP_") for name in ("transa", "transb"))
    (n, k), (b_k, m) = _sizes(a, transa), _sizes(b, transb)
    if b_k != k or _sizes(d, "N") != (n, m):
        raise ValueError("the matrices do not fit each other")
    orders = sorted({matrix["order"] for matrix in (a, b, c, d) if "order" in matrix})
    extras = [extra for field in operation.items() if (extra := _extra(*field))]
    if "bias" in extras and (bias_type := operation.get("biasDataType", d["type"])) != d["type"]:
        extras[extras.index("bias")] = f"a {_DTYPES.get(bias_type, bias_type)} bias"
    # The library prints "?" for a value that it does not read, such as one on the device.
    hides_beta = beta == "?"
    adds_c = not hides_beta and beta.strip("-0.(,)") != ""
    a_dtype, b_dtype, d_dtype = (_DTYPES.get(x["type"], x["type"]) for x in (a, b, d))
    return Call(
        m,
        k,
        n,
        input_dtype(a_dtype, b_dtype),
        d_dtype,
        layout=" ".join([transa + transb, *orders]),
        is_batched=any(int(x.get("batchCount", 1)) != 1 or "batchMode" in x for x in (a, b, d)),
        is_padded=any(int(x["ld"]) != int(x["rows"]) for x in (a, b, d)),
        extras=(*extras, "nonzero beta") if adds_c else tuple(extras),
        hides_beta=hides_beta,
    )


def _sizes(matrix: dict[str, str], transpose: str) -> tuple[int, int]:
    rows, cols = int(matrix["rows"]), int(matrix["cols"])
    return (rows, cols) if transpose == "N" else (cols, rows)


def _extra(name: str, value: str) -> str | None:
    if name in _NO_EXTRA or (name == "computeType" and value in _USUAL_COMPUTE_TYPES):
        return None
    # Alpha and beta on the device are still two numbers. The other modes make vectors of them.
    if name == "pointerMode" and value.endswith("DEVICE"):
        return None
    if name == "epilogue":
        return value.removeprefix("EPILOGUE_").lower()
    # Addresses differ from call to call, and would split one reason into many.
    return name.removesuffix("Pointer") if name.endswith("Pointer") else f"{name}={value}"
