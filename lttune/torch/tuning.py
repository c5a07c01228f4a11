"""Tuning and warming up the layers of a converted model."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lttune.cache.lookup import Cache
from lttune.core.resources import FilePath, user_path
from lttune.core.scheme import Scheme
from lttune.runtime import caches
from lttune.runtime.ready import waiting
from lttune.torch.fusion.joining import joins
from lttune.torch.layers.int8 import layers_of, use_cache
from lttune.tuning import api
from lttune.workloads.grids import paddle_ms


class _Gemm(NamedTuple):
    k: int
    n: int
    device: torch.device
    scheme: Scheme
    has_bias: bool
    cache: FilePath | None


def _gemms(model: nn.Module) -> dict[_Gemm, Callable[[Tensor], Tensor]]:
    """Each different call that the model makes, and a function that makes it."""
    joined = {part: join for join in joins(model) for part in join.parts.values()}
    gemms: dict[_Gemm, Callable[[Tensor], Tensor]] = {}
    for layer in layers_of(model).values():
        runner, device = joined.get(layer, layer), layer.weight_scale.device
        k, n = layer.in_features, runner.out_features
        gemm = _Gemm(k, n, device, layer.scheme, runner.bias is not None, layer.cache)
        gemms[gemm] = runner.forward
    return gemms


def _activation_dtype(model: nn.Module) -> Any:
    return next((p.dtype for p in model.parameters() if p.is_floating_point()), torch.bfloat16)


def tune(
    model: nn.Module, path: FilePath, *, m: Iterable[int] | None = None, dtype: Any = None
) -> Cache:
    """Tune a converted model's layers, each on its own GPU, into `path`, and make them use it.

    `m` lists the token counts, by default 37 from 1 to 32768; those in `path` are skipped.
    `dtype` is that of the activations, by default that of the model's parameters. Layers that
    are still on the CPU are tuned on the current GPU.
    """
    gemms, ms = _gemms(model), paddle_ms() if m is None else list(m)
    for device in dict.fromkeys(gemm.device for gemm in gemms):
        sizes = {(gemm.k, gemm.n) for gemm in gemms if gemm.device == device}
        with torch.cuda.device(device if device.type == "cuda" else -1):
            cache = api.tune(
                [(tokens, k, n) for k, n in sizes for tokens in ms],
                path=path,
                op="gemm_dequant",
                out_dtype=dtype or _activation_dtype(model),
                constant_weights=True,
            )
    caches.replace_rows({str(user_path(path).absolute()): cache})
    use_cache(model, path)
    return cache


def warm_up(model: nn.Module, m: Iterable[int], *, dtype: Any = None) -> None:
    """Compile and load the kernels for these token counts now, and not at their first use."""
    dtype, ms = dtype or _activation_dtype(model), list(m)
    with waiting():
        for gemm, run in _gemms(model).items():
            for tokens in ms:
                run(torch.zeros(tokens, gemm.k, dtype=dtype, device=gemm.device))
