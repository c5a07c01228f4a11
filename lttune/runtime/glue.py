"""The small kernels between the GEMMs. Each starts while the kernel before it ends, and lets a
GEMM with `constant_weights` fetch those meanwhile.
"""

from collections import namedtuple
from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache
from math import gcd
from typing import Any, NamedTuple

from lttune.core.call import FULL_ALIGNMENT
from lttune.core.scheme import rotation_of
from lttune.cuda import driver
from lttune.cuda.arrays import dense_strides, describe, kind_of
from lttune.cuda.driver import Gpu
from lttune.errors import ArgumentError
from lttune.kernels import quantize as quantize_kernel
from lttune.kernels import sum_choices as sum_kernel
from lttune.ops.arguments import Arguments, number_bits
from lttune.ops.glue import quantize_call, sum_call


class Glue(NamedTuple):
    outputs: Sequence[tuple[tuple[int, ...], str]]  # The shape and the dtype of each.
    # It takes a stream, and the addresses of the inputs and the outputs. None if there is no work.
    launch: Callable[[int, tuple[int, ...]], None] | None
    results: Callable[[list[Any]], tuple[Any, ...]] = tuple  # What the caller gets of the outputs.


@lru_cache(maxsize=2**14)
def _prepare(bind: Callable[..., Glue], names: Any, *described: Any) -> tuple[Any, ...]:
    kind, layouts, alignments, options = described
    given = Arguments(kind, names(*layouts), names(*alignments))
    if given.device < 0:
        raise ArgumentError(f"{names._fields[0]} must be on a GPU")
    outputs, launch, results = bind(gpu := driver.get_gpu(given.device), given, *options)
    allocations = [(shape, dense_strides(shape), kind.dtype(dtype)) for shape, dtype in outputs]
    return gpu, given.numbers, allocations, launch, results


def run_glue(
    bind: Callable[..., Glue], names: type, given: tuple[Any, ...], options: tuple[Hashable, ...]
) -> tuple[Any, ...]:
    """`given` has the fields of the named tuple `names`. `bind` gets a GPU, Arguments, options."""
    kind, layouts, alignments, at = describe(given)
    prepared = _prepare(bind, names, kind, layouts, alignments, options)
    gpu, numbers, allocations, launch, results = prepared
    if not kind.is_current(gpu.index):
        with kind.made_current(gpu):
            return run_glue(bind, names, given, options)
    for place, name in numbers:
        at[place] = number_bits(name, given[place])
    outputs = []
    for allocation in allocations:
        outputs.append(array := kind.empty(*allocation))
        at.append(kind.address(array))
    if launch:
        launch(kind.stream(gpu.index), tuple(at))
    return results(outputs)  # type: ignore[no-any-return]


_Plain = namedtuple("_Plain", "x")
_Floats = namedtuple("_Floats", "x x_scale x_zero_point")
_Normed = namedtuple("_Normed", "x norm_weight residual")
_Weighted = namedtuple("_Weighted", "x weights")


def _quantizing(
    gpu: Gpu, given: Arguments, dtype: Any, eps: float | None, rotate: bool | int, *flags: Any
) -> Glue:
    pad, per_tensor, asymmetric, constant_weights = map(bool, flags)
    scheme = per_tensor, asymmetric or given.has("x_zero_point"), rotation_of(rotate), dtype
    norm = None if eps is None else quantize_kernel.Norm(eps)
    call = quantize_call(given, pad, *scheme, norm, constant_weights)
    outputs = quantize_kernel.outputs(call)
    late = *given.layouts._fields, *outputs
    glue = Glue([*outputs.values()], quantize_kernel.bind(gpu, call, late) if call.m else None)
    if call.values_stride == call.k and "ranges" not in outputs:
        return glue
    # The caller sees neither the padding nor the scratch memory.
    count = len(outputs) - ("ranges" in outputs)
    return glue._replace(results=lambda made: (made[0][:, : call.k], *made[1:count]))


def quantize(
    x: Any,
    *,
    x_scale: Any = None,
    x_zero_point: Any = None,
    asymmetric: bool = False,
    per_tensor: bool = False,
    rotate: bool | int = False,
    pad: bool = False,
    dtype: Any = "int8",
    constant_weights: bool = False,
) -> tuple[Any, ...]:
    """Return int8 values [M, K] and float32 scales [M], for `gemm_dequant`'s x and x_scale.

    x is float16, bfloat16 or float32 [M, K]. A row's scale is its largest magnitude over 127, and
    its values are x / scale rounded to the nearest, ties to even. An all-zero row gives zeros and
    the scale 0. A row with NaN or infinity gives zeros and the scale NaN, so that its row of a
    product is NaN. The `dtype` "fp8" gives values for `gemm` instead, with 448 for 127.

    `asymmetric` spreads a row's range over -128 to 127, and returns int32 zero points [M] third.
    `per_tensor` finds one range for all rows. `x_scale`, and `x_zero_point` if asymmetric, are
    static values to use instead; what lies beyond their range saturates. `rotate` first applies a
    Hadamard transform to blocks of inputs, which w must have had too: of 64 if True, and of 1024
    for the wide rotation of `lttune.torch`. With `pad`, the values are a view whose rows start on
    16 bytes, which spares the GEMM a copy where K is odd.

    A GEMM with `constant_weights` that follows starts to fetch them once all work before this call
    has ended. With `constant_weights` here too, it does not wait for that.
    """
    options = dtype, None, rotate, pad, per_tensor, asymmetric, constant_weights
    if x_scale is None and x_zero_point is None and not (asymmetric or per_tensor or pad):
        # For the usual call, run_glue written out: that spares the host a fifth of its time.
        x_type: type = type(x)
        kind = kind_of(x_type)
        at, address = kind.address(x), kind.address
        gpu, _, (like_x, like_scales), launch, _ = _prepare(
            _quantizing, _Plain, kind, (kind.layout(x),), (gcd(at, FULL_ALIGNMENT),), options
        )
        if launch and kind.is_current(gpu.index):
            values, scales = kind.empty(*like_x), kind.empty(*like_scales)
            launch(kind.stream(gpu.index), (at, address(values), address(scales)))
            return values, scales
    return run_glue(_quantizing, _Floats, (x, x_scale, x_zero_point), options)


def norm_quantize(
    x: Any,
    norm_weight: Any,
    eps: float = 1e-6,
    *,
    residual: Any = None,
    asymmetric: bool = False,
    rotate: bool | int = False,
    pad: bool = False,
    dtype: Any = "int8",
    constant_weights: bool = False,
) -> tuple[Any, ...]:
    """As `quantize` of the RMSNorm, h / sqrt(mean(h * h) + eps) * norm_weight, in one kernel.

    h is x or, with a `residual` like x, their sum in x's dtype, which is then returned last.
    `norm_weight` is [K] of that dtype. The values are those of h * norm_weight in float32, and
    their scale is divided by the square root, so the norm itself is never rounded to 16 bits.
    """
    if not isinstance(eps, int | float):
        raise ArgumentError(f"eps must be a number, not {eps!r}")
    options = dtype, eps, rotate, pad, False, asymmetric, constant_weights
    return run_glue(_quantizing, _Normed, (x, norm_weight, residual), options)


def _summing(gpu: Gpu, given: Arguments) -> Glue:
    call = sum_call(given)
    launch = sum_kernel.bind(gpu, call) if call.tokens and call.n else None
    return Glue([((call.tokens, call.n), call.dtype)], launch)


def sum_choices(x: Any, weights: Any) -> Any:
    """Return [tokens, N]: the sum over i of x[token * top_k + i] * weights[token, i].

    x is what `gather_gemm_scatter` returns for experts, and `weights` is [tokens, top_k]. Both are
    float16, bfloat16 or float32. The sum runs in the order of i, each step rounded to float32, and
    is cast to x's dtype. So it is the same on every run.
    """
    return run_glue(_summing, _Weighted, (x, weights), ())[0]
