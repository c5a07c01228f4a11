"""The dtypes that lttune knows. Each is a string, whichever library the arrays are from."""

from typing import Any

FP8 = "float8_e4m3fn"
# In the order of Dtype in cuda_src/common/types.cuh.
ITEM_BYTES = {
    "int32": 4,
    "float32": 4,
    "float16": 2,
    "bfloat16": 2,
    "float64": 8,
    "int8": 1,
    FP8: 1,
    "int64": 8,
}
DTYPE_NUMBERS = {dtype: number for number, dtype in enumerate(ITEM_BYTES)}
HALF_DTYPES = ("bfloat16", "float16")
DEQUANT_DTYPES = (*HALF_DTYPES, "float32")
GEMM_DTYPES = ("int8", *HALF_DTYPES, FP8)
GATHER_DTYPES = ("int8", *HALF_DTYPES, "float32", "float64")
SHORT_NAMES = {
    "bf16": "bfloat16",
    "fp16": "float16",
    "fp8": FP8,
    "fp32": "float32",
    "fp64": "float64",
}


def dtype_name(dtype: Any) -> str:
    """`float16` for that string, for `fp16`, and for NumPy's, CuPy's or PyTorch's object."""
    name = str(getattr(dtype, "__name__", dtype)).lower().removeprefix("torch.")
    return SHORT_NAMES.get(name, name)


def out_dtypes(dtype: str) -> tuple[str, ...]:
    """The float outputs that a product of such inputs may have, the usual one first."""
    return (dtype, "float32") if dtype in HALF_DTYPES else DEQUANT_DTYPES
