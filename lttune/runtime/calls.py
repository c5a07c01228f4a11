"""The functions that run on a caller's arrays."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from lttune.cache.lookup import Cache
from lttune.core.call import Operands
from lttune.core.dtypes import DEQUANT_DTYPES
from lttune.cuda import driver
from lttune.cuda.arrays import ArrayKind, Layout, describe
from lttune.cuda.driver import Gpu
from lttune.kernels import quantize as quantize_kernel
from lttune.ops import GATHER, GEMM, GEMM_DEQUANT
from lttune.ops.arguments import Arguments
from lttune.runtime.launching import run
from lttune.runtime.rulebook import Rulebook


def gemm(
    x: Any,
    w: Any,
    *,
    w_scale: Any = None,
    x_scale: Any = None,
    bias: Any = None,
    out_dtype: Any = None,
    out: Any = None,
    cache: Cache | None = None,
) -> Any:
    """Return x @ w.T as [M, N], on the current stream.

    x is [M, K] and w is [N, K]: CuPy arrays or PyTorch tensors, row-major, with any row stride.
    Without `cache`, the file named by LTTUNE_CACHE is used, else cuBLASLt's own choice.

    int8 gives int32. bfloat16 and float16 give their own dtype, or float32 if asked, and may have
    a bias of the output's dtype. float8_e4m3fn may also have scales, as in `gemm_dequant`.
    """
    return run(GEMM.name, Operands(x, w, out, w_scale, x_scale, bias), out_dtype, None, cache)


def gemm_dequant(
    x: Any,
    w: Any,
    w_scale: Any,
    *,
    x_scale: Any = None,
    bias: Any = None,
    out_dtype: Any = None,
    out: Any = None,
    constant_weights: bool = False,
    cache: Cache | None = None,
) -> Any:
    """Return cast(float32(x @ w.T) * w_scale[n] * x_scale[m] + bias[n]) as [M, N].

    x and w are int8, else as in `gemm`. w_scale holds 1 or N float32 values, x_scale 1 or M; bias
    holds N of float32 or of the output's dtype. That dtype is float16, bfloat16 or float32: it
    follows `out`, else is bfloat16. Every step is rounded to float32, so all plans agree exactly.

    `constant_weights` promises that no kernel still in flight on this stream writes w, which may
    then be fetched before that kernel ends.
    """
    given = Operands(x, w, out, w_scale, x_scale, bias)
    return run(GEMM_DEQUANT.name, given, out_dtype, constant_weights, cache)


def gather_gemm_scatter(
    x: Any,
    w: Any,
    rules: Rulebook | Any,
    *,
    w_scale: Any = None,
    x_scale: Any = None,
    bias: Any = None,
    out_dtype: Any = None,
    out: Any = None,
    cache: Cache | None = None,
) -> Any:
    """Multiply rows of x by the weights of their groups, without a gathered copy.

    Float x is [rows, K] and w is [groups, K, N]. int8 w is [groups, N, K], with w_scale and the
    bias [groups, N] and x_scale for each row of x, as in `gemm_dequant`.

    `rules` is a Rulebook, for floats, or the experts that each token chose: int32 or int64
    [tokens, top_k] on the GPU. Then x has a row for each token or for each choice, and the result
    one for each choice; that of an expert that does not exist is zero. `out` is overwritten.
    """
    book, experts = (rules._rules, None) if isinstance(rules, Rulebook) else (None, rules)
    given = Operands(x, w, out, w_scale, x_scale, bias, rules=experts)
    return run(GATHER.name, given, out_dtype, book, cache)


class _Quantizer(NamedTuple):
    gpu: Gpu
    context: int
    int8: Any
    float32: Any
    launch: Callable[[int, Sequence[int]], None]


@lru_cache(maxsize=2**14)
def _prepare_quantize(kind: ArrayKind, x: Layout, alignment: int) -> _Quantizer:
    given = Arguments(kind, Operands(x, None, None), Operands(alignment, 0, 0))
    rows = given.matrix("x", DEQUANT_DTYPES)
    gpu, (m, k) = driver.get_gpu(given.device), rows.shape
    with gpu.preparing():
        launch = quantize_kernel.bind(gpu, m, k, rows.strides[0], rows.dtype, alignment)
    context = driver.primary_context(gpu.index)
    return _Quantizer(gpu, context, kind.dtype("int8"), kind.dtype("float32"), launch)


def quantize(x: Any) -> tuple[Any, Any]:
    """Return int8 values [M, K] and float32 scales [M], for `gemm_dequant`'s x and x_scale.

    x is float16, bfloat16 or float32 [M, K]. A row's scale is its largest magnitude over 127, and
    its values are x / scale rounded to the nearest, ties to even. An all-zero row gives zeros and
    the scale 0. A row with NaN or infinity gives zeros and the scale NaN, so that its row of a
    product is NaN.
    """
    kind, (layout,), (alignment,), (address,) = describe((x,))
    gpu, context, int8, float32, launch = _prepare_quantize(kind, layout, alignment)
    if driver.current_context() != context:
        with gpu.active():
            return quantize(x)
    m, k = x.shape
    values, scales = kind.empty((m, k), int8), kind.empty((m,), float32)
    if m:
        launch(kind.stream(gpu.index), (address, kind.address(values), kind.address(scales)))
    return values, scales
