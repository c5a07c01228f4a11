"""Random calls with awkward layouts, and their right answers from NumPy."""

import math
from dataclasses import dataclass
from functools import partial

import ml_dtypes
import numpy as np

import lttune
from lttune.cache.entry import Entry, Origin, Role
from lttune.cache.lookup import Cache
from lttune.core.problem import Problem
from lttune.cuda.libraries import load_cupy
from lttune.kernels.plain import PLAIN

DTYPES = {
    "bfloat16": ml_dtypes.bfloat16,
    "float16": np.float16,
    "float32": np.float32,
    "int32": np.int32,
}
GUARD = 0xA5
GUARD_BYTES = 512


def forcing(plan, m, k, n):
    """A cache whose rows name no machine, so that this plan runs wherever it fits."""
    problems = Problem(m, k, n, "gemm_dequant"), Problem(m, k, n, "gemm")
    return Cache([Entry(problem, plan, 1.0, 0, Role.BEST, Origin()) for problem in problems])


def random_int8(rng, *shape):
    values = rng.integers(-128, 128, shape, dtype=np.int8)
    values[:1] = -128  # The one value without a negative, and the largest product.
    return values


def exact_sums(x, w):
    return (x.astype(np.float64) @ w.astype(np.float64).T).astype(np.int32)


def dequantized(sums, w_scale, x_scale, bias, dtype):
    y = sums.astype(np.float32) * w_scale
    if x_scale is not None:
        y = y * np.reshape(x_scale, (-1, 1))
    if bias is not None:
        y = y + bias.astype(np.float32)
    with np.errstate(over="ignore"):
        return y.astype(DTYPES[dtype])


def activated(y, name):
    with np.errstate(over="ignore"):
        if name == "gelu":
            return y * np.vectorize(math.erfc, otypes=[float])(-y / math.sqrt(2)) / 2
        cubic = math.sqrt(8 / math.pi) * (y + 0.044715 * y**3)
        return y / (1 + np.exp(-y if name == "silu" else -cubic))


def gated(y, gate):
    """In float64, and how far the kernels' float32 may be from it."""
    gates, ups = np.split(y.astype(np.float64), 2, -1)
    return activated(gates, gate) * ups, 2**-21 * abs(gates * ups)


def expected_gated(y, gate, dtype, reference):
    """All plans must give `reference`'s bits, and those must be right but for their rounding."""
    exact, slack = gated(y, gate)
    limits, found = ml_dtypes.finfo(DTYPES[dtype]), reference.get()
    allowed = slack + float(limits.eps) / 2 * abs(exact) + float(limits.smallest_subnormal)
    is_close = abs(found.astype(np.float64) - exact) <= allowed
    assert (is_close | (abs(exact) > float(limits.max))).all()
    return found


class Padded:
    """A matrix in an allocation of its own, with guard bytes around it and between its rows.

    An input has no guard, so that compute-sanitizer sees a read just outside it.
    """

    def __init__(self, values, pad=0, offset=0, guard_bytes=0):
        cupy = load_cupy()
        self._values, item = values, values.itemsize
        self._strides = (values.shape[1] + pad) * item, item
        self._start = guard_bytes + offset * item
        self._size = max(1, self._start + len(values) * self._strides[0] + guard_bytes)
        with cupy.cuda.using_allocator(None):
            self._memory = cupy.array(self._image(values))
        pointer = self._memory.data + self._start
        self.array = cupy.ndarray(values.shape, values.dtype, pointer, self._strides)

    def _image(self, values):
        image = np.full(self._size, GUARD, np.uint8)
        np.ndarray(values.shape, values.dtype, image, self._start, self._strides)[...] = values
        return image

    def values(self):
        layout = self._values.shape, self._values.dtype
        return np.ndarray(*layout, self._memory.get(), self._start, self._strides)

    def wrong_bytes(self, expected):
        return int((self._memory.get() != self._image(expected)).sum())


def upload(values):
    return (
        None
        if values is None
        else Padded(np.reshape(values, (1, -1))).array.reshape(np.shape(values))
    )


@dataclass(frozen=True)
class Case:
    m: int
    k: int
    n: int
    dtype: str = "bfloat16"
    input_pad: int = 0
    input_offset: int = 0
    output_pad: int = 0
    output_offset: int = 0
    constant_weights: bool = False
    seed: int = 0
    zero_points: bool = False
    gate: str = ""

    def check(self, cache=None):
        """Run with a random epilogue, and compare every byte in and around the output."""
        rng = np.random.default_rng(self.seed)
        x, w = random_int8(rng, self.m, self.k), random_int8(rng, self.n, self.k)
        inputs = [Padded(a, self.input_pad, self.input_offset).array for a in (x, w)]
        poison = np.full((self.m, self.n // (2 if self.gate else 1)), -1, np.int32).astype(
            DTYPES[self.dtype]
        )
        out = Padded(poison, self.output_pad, self.output_offset, GUARD_BYTES)
        expected = exact_sums(x, w)
        if self.dtype == "int32":
            lttune.gemm(*inputs, out=out.array, cache=cache)
        else:

            def scales(count):
                return rng.uniform(-2e-2, 2e-2, rng.choice([1, count, count])).astype(np.float32)

            w_scale, x_scale = scales(self.n), scales(self.m) if rng.random() < 0.7 else None
            bias = rng.normal(size=self.n).astype(DTYPES[rng.choice([self.dtype, "float32"])])
            bias = bias if rng.random() < 0.6 else None
            asymmetry = {}
            if self.zero_points:
                zero_points = rng.integers(-128, 128, rng.choice([1, self.m]), np.int32)
                w_sums = w.sum(axis=1, dtype=np.int32)
                asymmetry = {"x_zero_point": upload(zero_points), "w_sums": upload(w_sums)}
                expected = exact_sums(x - zero_points[:, None], w)
            terms = {"x_scale": upload(x_scale), "bias": upload(bias), **asymmetry}
            run = partial(lttune.gemm_dequant, *inputs, upload(w_scale), gate=self.gate, **terms)
            run(out=out.array, constant_weights=self.constant_weights, cache=cache)
            expected = dequantized(
                expected, w_scale, x_scale, bias, "float32" if self.gate else self.dtype
            )
            if self.gate:
                plain = run(out_dtype=self.dtype, cache=forcing(PLAIN, self.m, self.k, self.n))
                expected = expected_gated(expected, self.gate, self.dtype, plain)
        assert out.wrong_bytes(expected) == 0, (self, cache and str(next(iter(cache)).plan))
