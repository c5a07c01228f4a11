"""Checking a whole float output against float64 arithmetic, on the GPU."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from lttune.core.dtypes import DTYPE_NUMBERS, FP8, ITEM_BYTES
from lttune.core.problem import Problem
from lttune.cuda.checking.workbench import Workbench
from lttune.cuda.nvrtc import Build

COMPARE_BUILD = Build("checking/compare")
BUFFER = "the reference"
_TILE = 128  # As in reference.cu.
# Twice the most that rounding to each dtype changes a value, relative to it.
_ROUNDING = {"bfloat16": 2**-7, "float16": 2**-10, "float32": 2**-22, "float64": 2**-50}
# What a sum of terms below 4 may be off by, over the root of their count. Tensor cores cut off
# where others round, and keep only about 14 bits of an fp8 sum between their float32 additions.
_SUMMING = {"int8": 2**-30, FP8: 2**-7, "float32": 2**-15, "float64": 2**-42}
_HALF_SUMMING = 2**-11


class Tolerance(NamedTuple):
    relative: float
    absolute: float

    @classmethod
    def of(cls, problem: Problem, terms: int) -> "Tolerance":
        """For the workbench's random data. One term that is missing is well outside it."""
        drift = _SUMMING.get(problem.dtype, _HALF_SUMMING) * (1 + terms / 2**13)
        subnormal = 2**-24 if problem.out_dtype == "float16" else 0
        return cls(_ROUNDING[problem.out_dtype], subnormal + drift * math.sqrt(terms))


class Values(NamedTuple):
    address: int
    dtype: str


def mismatches(
    bench: Workbench, found: Values, expected: Values, count: int, tolerance: Tolerance
) -> int:
    """How many of `count` values are outside the tolerance. NaN always is."""
    total = bench.zeros("mismatches", 8)
    bench.launch(
        "count_mismatches",
        8 * bench.gpu.sm_count,
        COMPARE_BUILD,
        found=found.address,
        found_dtype=DTYPE_NUMBERS[found.dtype],
        expected=expected.address,
        expected_dtype=DTYPE_NUMBERS[expected.dtype],
        mismatches=total,
        count=count,
        **tolerance._asdict(),
    )
    return int.from_bytes(bench.download(total, 8), "little")


class Product(NamedTuple):
    """Addresses, 0 where absent, and strides in elements; see Product in reference.cu."""

    m: int
    x: int
    w: int
    w_k_stride: int
    w_n_stride: int
    scale_stride: int
    w_scale: int = 0
    x_scale: int = 0
    bias: int = 0
    in_rows: int = 0
    out_rows: int = 0


def product_build(dtype: str) -> Build:
    return Build.of("checking/reference", in_dtype=dtype)


def _stored_dtype(problem: Problem) -> str:
    return "float64" if problem.dtype == "float64" else "float32"


def reference_bytes(problem: Problem, rows: int) -> int:
    return rows * problem.n * ITEM_BYTES[_stored_dtype(problem)]


class Reference:
    """The right output, of `rows` rows: the sum of products."""

    def __init__(
        self, bench: Workbench, problem: Problem, rows: int, products: Sequence[Product]
    ) -> None:
        self._bench, self._problem, self._count = bench, problem, rows * problem.n
        address = bench.zeros(BUFFER, reference_bytes(problem, rows))
        self._expected = Values(address, _stored_dtype(problem))
        build = product_build(problem.dtype)
        shared = {"expected": address, "k": problem.k, "n": problem.n}
        shared["bias_dtype"] = DTYPE_NUMBERS[problem.out_dtype]
        shared["expected_dtype"] = DTYPE_NUMBERS[self._expected.dtype]
        for product in products:
            if blocks := math.ceil(product.m / _TILE) * math.ceil(problem.n / _TILE):
                bench.launch("add_product", blocks, build, **product._asdict(), **shared)

    def matches(self, y: int, terms: int) -> bool:
        """`terms` is the most that any one sum has."""
        found, tolerance = Values(y, self._problem.out_dtype), Tolerance.of(self._problem, terms)
        return not mismatches(self._bench, found, self._expected, self._count, tolerance)
