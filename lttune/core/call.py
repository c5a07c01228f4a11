"""The one description of a GEMM call and its epilogue.

A `Call` is all that stays the same from launch to launch, and `Operands` what changes. The check
of a caller's arguments, the kernels' struct and macros, and the cache's key follow from these.
"""

from collections.abc import Callable
from functools import lru_cache, wraps
from typing import Any, Generic, NamedTuple, TypeVar

from lttune.core.dtypes import FP8, ITEM_BYTES
from lttune.core.problem import Problem
from lttune.core.scheme import ROW_BYTES
from lttune.core.variant import Variant

# No plan asks for more alignment than this, and fresh arrays have it.
FULL_ALIGNMENT = 256
# The activations of cuda_src/gemm/activations.cuh.
GATES = ("silu", "gelu", "gelu_tanh")

_T = TypeVar("_T")
_ABSENT: Any = None


class Operands(NamedTuple, Generic[_T]):
    """One thing for each operand: its array, its layout, or what a launch needs of it.

    A launch gets each array's address, a number's bits, and 0 for an operand that is absent.
    """

    x: _T
    w: _T
    out: _T
    w_scale: _T = _ABSENT
    x_scale: _T = _ABSENT
    bias: _T = _ABSENT
    x_zero_point: _T = _ABSENT
    w_sums: _T = _ABSENT
    rules: _T = _ABSENT  # The experts that tokens chose, for gather_gemm_scatter.
    sorted_rules: _T = _ABSENT  # Their sorted form, if a Routing has made it.
    norm_weight: _T = _ABSENT  # Of an RMSNorm in front of a linear layer.
    normed: _T = _ABSENT  # Where that norm's floats go, if they are wanted.
    residual: _T = _ABSENT  # What is added to x before that norm.
    sums: _T = _ABSENT  # Where their sum goes.
    norm_bias: _T = _ABSENT  # Of a LayerNorm in that place.
    quantized: _T = _ABSENT  # A linear layer's quantised x, if its siblings share it.


def addresses(**given: int) -> Operands[int]:
    return Operands(**dict.fromkeys(Operands._fields, 0) | given)


class Term(NamedTuple):
    """An operand of the epilogue. Its arithmetic is in cuda_src/gemm/terms.cuh."""

    is_per_token: bool  # Otherwise it has a value for each channel.
    dtype: str
    may_be_number: bool = False
    may_have_out_dtype: bool = False
    # One that would cost every kernel time or space is compiled in only under HAS_<NAME>.
    is_optional_code: bool = False


TERMS = {
    "w_scale": Term(False, "float32", may_be_number=True),
    "x_scale": Term(True, "float32", may_be_number=True),
    "bias": Term(False, "float32", may_have_out_dtype=True),
    "x_zero_point": Term(True, "int32", may_be_number=True, is_optional_code=True),
    "w_sums": Term(False, "int32", is_optional_code=True),
}


class TermLayout(NamedTuple):
    """How a call gives one of TERMS. Strides count elements, and 0 repeats one value."""

    name: str
    stride: int = 1
    dtype: str = "float32"
    is_number: bool = False
    group_stride: int = 0  # From one expert's values to the next one's.
    alignment_bytes: int = FULL_ALIGNMENT


class Call(NamedTuple):
    """out [M, N] from x [M, K] and w [N, K]. Strides count the elements from row to row."""

    m: int
    k: int
    n: int
    x_stride: int
    w_stride: int
    out_stride: int
    dtype: str = "int8"
    out_dtype: str = "int32"
    terms: tuple[TermLayout, ...] = ()  # Those that are present.
    constant_weights: bool = False
    x_alignment_bytes: int = FULL_ALIGNMENT
    w_alignment_bytes: int = FULL_ALIGNMENT
    out_alignment_bytes: int = FULL_ALIGNMENT
    gate: str = ""  # One of GATES. w's rows are then gates and ups, and out has N / 2 columns.
    activation: str = ""  # One of GATES, for a call without a gate.

    @classmethod
    def dense(cls, problem: Problem) -> "Call":
        """The call that the tuner times: fresh arrays without padding."""
        (m, k, n, _, dtype, out_dtype, _), variant = problem, Variant.of(problem.variant)
        terms = []
        if dtype in ("int8", FP8) and out_dtype != "int32":
            stride = int(dtype == "int8" or variant.row_scales)
            terms = [TermLayout("w_scale", stride), TermLayout("x_scale", stride)]
        if variant.bias:
            terms.append(TermLayout("bias", dtype=out_dtype))
        return cls(m, k, n, k, k, n, dtype, out_dtype, tuple(terms), variant.constant_weights)

    @property
    def variant(self) -> Variant:
        """Our int8 kernels are as fast with any terms; cuBLASLt has other kernels for each."""
        if self.dtype == "int8":
            return Variant(self.constant_weights)
        strides = {term.name: term.stride for term in self.terms}
        row_scales = bool(strides.get("w_scale") or strides.get("x_scale"))
        return Variant(self.constant_weights and self.dtype == FP8, row_scales, "bias" in strides)

    def problem(self, op: str) -> Problem:
        """The key of this call in a cache."""
        return Problem(self.m, self.k, self.n, op, self.dtype, self.out_dtype, _variant_text(self))

    @property
    def rows_per_channel(self) -> int:
        return 2 if self.gate else 1

    @property
    def channels(self) -> int:
        return self.n // self.rows_per_channel

    @property
    def out_shape(self) -> tuple[int, int]:
        return self.m, self.channels

    @property
    def out_is_aligned(self) -> bool:
        """Whether every row of out starts and ends on 16 bytes."""
        row_bytes = (self.out_stride | self.channels) * ITEM_BYTES[self.out_dtype]
        return not (self.out_alignment_bytes | row_bytes) % ROW_BYTES

    @property
    def input_alignment_bytes(self) -> int:
        return min(self.x_alignment_bytes, self.w_alignment_bytes)

    @property
    def rows_do_not_overlap(self) -> bool:
        return 0 < self.k <= min(self.x_stride, self.w_stride)

    @property
    def inputs_are_aligned(self) -> bool:
        """Whether every row of an 8-bit x and w starts on 16 bytes."""
        bits = self.input_alignment_bytes | self.x_stride | self.w_stride
        return self.rows_do_not_overlap and not bits % ROW_BYTES

    def __str__(self) -> str:
        return f"M={self.m} K={self.k} N={self.n}"


def for_any_m(function: Callable[..., _T]) -> Callable[..., _T]:
    """Remember a function of a call, and of more arguments, that does not depend on the call's M.

    A server meets a new M thousands of times, and each must cost about as little as a few launches.
    """

    @lru_cache(maxsize=1024)
    def remembered(make: Any, all_but_m: tuple[Any, ...], *more: Any) -> _T:
        return function(make((1, *all_but_m)), *more)

    return wraps(function)(lambda call, *more: remembered(call._make, call[1:], *more))


@for_any_m
def _variant_text(call: Call) -> str:
    return str(call.variant)
