"""The functions that run on a caller's arrays."""

from typing import Any

from lttune.cache.lookup import Cache
from lttune.core.call import Operands
from lttune.ops import GATHER, GEMM, GEMM_DEQUANT
from lttune.runtime.launching import run
from lttune.runtime.rules import Routing, Rulebook


def gemm(
    x: Any,
    w: Any,
    *,
    w_scale: Any = None,
    x_scale: Any = None,
    bias: Any = None,
    out_dtype: Any = None,
    out: Any = None,
    constant_weights: bool = False,
    cache: Cache | None = None,
) -> Any:
    """Return x @ w.T as [M, N], on the current stream.

    x is [M, K] and w is [N, K]: CuPy arrays or PyTorch tensors, row-major, with any row stride.
    Without `cache`, the file named by LTTUNE_CACHE is used, else cuBLASLt's own choice.

    int8 gives int32. bfloat16 and float16 give their own dtype, or float32 if asked, and may have
    a bias of the output's dtype. float8_e4m3fn may also have scales, as in `gemm_dequant`.
    `constant_weights` is as there, and speeds up lttune's own kernels, which fp8 may run on.
    """
    given = Operands(x, w, out, w_scale, x_scale, bias)
    return run(GEMM.name, given, out_dtype, (bool(constant_weights),), cache)


def gemm_dequant(
    x: Any,
    w: Any,
    w_scale: Any,
    *,
    x_scale: Any = None,
    bias: Any = None,
    x_zero_point: Any = None,
    w_sums: Any = None,
    gate: str | None = None,
    out_dtype: Any = None,
    out: Any = None,
    constant_weights: bool = False,
    cache: Cache | None = None,
) -> Any:
    """Return cast(float32(x @ w.T) * w_scale[n] * x_scale[m] + bias[n]) as [M, N].

    x and w are int8, else as in `gemm`. w_scale holds 1 or N float32 values, x_scale 1 or M; bias
    holds N of float32 or of the output's dtype. That dtype is float16, bfloat16 or float32: it
    follows `out`, else is bfloat16. Every step is rounded to float32, so all plans agree exactly.

    For asymmetric x, x_zero_point holds 1 or M int32 values from -128 to 127, and w_sums the int32
    sums of w's rows. Their product is taken from x @ w.T in int32, which is exact up to K = 65,793.

    With `gate`, which is "silu", "gelu" or "gelu_tanh", the result is [M, N / 2]: that activation
    of the first half of the columns, times the second half, both taken before the cast.

    `constant_weights` promises that no kernel still in flight on this stream writes w, which may
    then be fetched before that kernel ends.
    """
    given = Operands(x, w, out, w_scale, x_scale, bias, x_zero_point, w_sums)
    return run(
        GEMM_DEQUANT.name, given, out_dtype, (bool(constant_weights), str(gate or "")), cache
    )


def gather_gemm_scatter(
    x: Any,
    w: Any,
    rules: Rulebook | Routing | Any,
    *,
    w_scale: Any = None,
    x_scale: Any = None,
    bias: Any = None,
    gate: str | None = None,
    out_dtype: Any = None,
    out: Any = None,
    cache: Cache | None = None,
) -> Any:
    """Multiply rows of x by the weights of their groups, without a gathered copy.

    Float x is [rows, K] and w is [groups, K, N]. int8 w is [groups, N, K], with w_scale and the
    bias [groups, N], x_scale for each row of x and perhaps a gate, as in `gemm_dequant`.

    `rules` is a Rulebook, for floats, or the experts that each token chose: int32 or int64
    [tokens, top_k] on the GPU, or their Routing. Then x has a row for each token or for each
    choice, and the result one for each choice; that of an expert that does not exist is zero.
    `out` is overwritten.
    """
    known, *arrays = rules._parts if isinstance(rules, Rulebook | Routing) else (None, rules)
    routed = dict(zip(("rules", "sorted_rules"), arrays, strict=False))
    given = Operands(x, w, out, w_scale, x_scale, bias, **routed)
    return run(GATHER.name, given, out_dtype, (known, str(gate or "")), cache)
