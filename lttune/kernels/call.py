"""A GEMM call, split into what is bound once and the addresses that change on every launch."""

import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from lttune.core.forms import Terms
from lttune.core.problem import CONSTANT_WEIGHTS, ITEM_BYTES, Problem
from lttune.cuda.lt.algorithms import Types
from lttune.cuda.lt.matmul import Geometry
from lttune.cuda.nvrtc import Build

# x, w, y, w_scale, x_scale and bias; 0 where absent.
Addresses = Sequence[int]
pack_addresses = struct.Struct("6Q").pack


@dataclass(frozen=True, slots=True)
class Epilogue:
    """Strides count elements; 0 repeats one value. A scale without an address is its `value`."""

    w_scale_stride: int = 1
    x_scale_stride: int = 1
    bias_stride: int = 1
    w_scale_value: float = 1.0
    x_scale_value: float = 1.0
    bias_dtype: str = "float32"
    is_dense: bool = True  # Whether cuBLASLt can read the terms as they are.


@dataclass(frozen=True, slots=True)
class Call:
    geometry: Geometry
    out_dtype: str
    epilogue: Epilogue = Epilogue()
    constant_weights: bool = False

    @classmethod
    def dense(cls, problem: Problem) -> "Call":
        """The call that the tuner times: fresh arrays without padding."""
        m, k, n = problem.m, problem.k, problem.n
        if problem.dtype == "int8":
            constant_weights = problem.variant == CONSTANT_WEIGHTS
            return cls(Geometry(m, k, n, k, k, n), problem.out_dtype, Epilogue(), constant_weights)
        types, terms = Types(problem.dtype, problem.out_dtype), Terms.of(problem.variant)
        epilogue = Epilogue(terms.row_scales, terms.row_scales, bias_dtype=problem.out_dtype)
        return cls(Geometry(m, k, n, k, k, n, types=types, terms=terms), types.out_dtype, epilogue)

    @property
    def dtype(self) -> str:
        return self.geometry.types.dtype

    @property
    def out_shape(self) -> tuple[int, int]:
        return self.geometry.m, self.geometry.n

    @property
    def rows_do_not_overlap(self) -> bool:
        g = self.geometry
        return 0 < g.k <= min(g.x_stride, g.w_stride)

    @property
    def inputs_are_aligned(self) -> bool:
        """Whether every row of x and w starts on 16 bytes."""
        g = self.geometry
        return (
            self.rows_do_not_overlap
            and not (g.input_alignment_bytes | g.x_stride | g.w_stride) % 16
        )

    def build(self, source: str, **macros: int | str) -> Build:
        """A kernel that writes this call's output."""
        g, item_bytes = self.geometry, ITEM_BYTES[self.out_dtype]
        whole = not (g.output_alignment_bytes | (g.y_stride | g.n) * item_bytes) % 16
        return Build.of(source, out_dtype=self.out_dtype, whole_vectors=int(whole), **macros)

    def packed(self) -> bytes:
        """The struct Gemm of gemm.cuh, after its addresses."""
        g, e = self.geometry, self.epilogue
        return struct.pack(
            "6q2f5i4x",
            *(
                g.x_stride,
                g.w_stride,
                g.y_stride,
                e.w_scale_stride,
                e.x_scale_stride,
                e.bias_stride,
            ),
            *(e.w_scale_value, e.x_scale_value, g.m, g.k, g.n),
            e.bias_dtype == "float32",
            self.constant_weights,
        )


class Bound(NamedTuple):
    """A plan made ready for one call. Scratch memory is lent to each launch, never kept."""

    launch: Callable[[int, Any, int], None]  # Stream, addresses and scratch.
    scratch_bytes: int = 0
