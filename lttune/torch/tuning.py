"""Tuning and warming up the layers of a converted model."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lttune.cache.lookup import Cache
from lttune.core.resources import FilePath, user_path
from lttune.errors import ArgumentError
from lttune.runtime import caches
from lttune.runtime.ready import waiting
from lttune.torch.fusion.fusing import joined_calls
from lttune.torch.layers.experts import Int8Experts
from lttune.torch.layers.module import Int8Module, layers_of, use_cache
from lttune.tuning import api
from lttune.workloads.grids import paddle_ms


class _Form(NamedTuple):
    """What the problems of one sweep have in common."""

    device: torch.device
    options: tuple[tuple[str, Any], ...]  # Of `lttune.tune`.


class _Gemm(NamedTuple):
    form: _Form
    sizes: tuple[tuple[int, int], ...]  # The K and N of each projection.
    rows_per_token: int
    kind: tuple[Any, ...]  # What else tells two calls apart.


def _run_experts(layer: Int8Experts, x: Tensor) -> Tensor:
    chosen = x.new_zeros((len(x), layer.top_k), dtype=torch.int64)
    return layer.forward(x, chosen, chosen.to(x.dtype))


def _gemms(model: nn.Module) -> dict[_Gemm, Callable[[Tensor], object]]:
    """Each different call that the model makes, and a function that makes it."""
    every = layers_of(model).values()
    calls: list[tuple[list[Any], Callable[[Tensor], object]]] = list(joined_calls(model))
    joined = {layer for layers, _ in calls for layer in layers}
    calls += [([each], each.forward) for each in every if each not in joined]
    gemms: dict[_Gemm, Callable[[Tensor], object]] = {}
    for layers, run in calls:
        first = layers[0]
        if not (weights := [weight.held for weight in first.int8_weights().values()]):
            continue
        device, kind = weights[0].w.device, (weights[0].scheme, first.cache)
        if isinstance(first, Int8Experts):
            sizes = tuple((stack.w.shape[2], stack.w.shape[1]) for stack in weights)
            form = _Form(device, (("experts", first.num_experts),))
            gemms[_Gemm(form, sizes, first.top_k, kind)] = partial(_run_experts, first)
        else:
            sizes = ((first.in_features, sum(layer.out_features for layer in layers)),)
            form = _Form(device, tuple(first._problem.items()))
            gemms[_Gemm(form, sizes, 1, (*kind, first.bias is None, first in joined))] = run
    return gemms


def _activation_dtype(model: nn.Module) -> Any:
    """The int8 layers go first, as a 16-bit model may keep some other parts in float32.

    One that was made from bare values shows float32, which says nothing of x.
    """
    for module in *layers_of(model).values(), *model.modules():
        for p in module.parameters(recurse=False):
            if p.is_floating_point() and (p.itemsize == 2 or not isinstance(module, Int8Module)):
                return p.dtype
    return torch.bfloat16


def tune(
    model: nn.Module, path: FilePath, *, m: Iterable[int] | None = None, dtype: Any = None
) -> Cache:
    """Tune a converted model's layers, each on its own GPU, into `path`, and make them use it.

    `m` lists the token counts, by default 37 from 1 to 32768; those in `path` are skipped.
    `dtype` is that of the activations, by default that of the model's weights. Layers that
    are on the CPU, or offloaded, are tuned on the current GPU.
    """
    gemms, ms = _gemms(model), paddle_ms() if m is None else list(m)
    for form in dict.fromkeys(gemm.form for gemm in gemms):
        own = [gemm for gemm in gemms if gemm.form == form]
        shapes = {
            (tokens * g.rows_per_token, *sizes) for g in own for sizes in g.sizes for tokens in ms
        }
        with torch.cuda.device(form.device if form.device.type == "cuda" else -1):
            out_dtype = dtype or _activation_dtype(model)
            cache = api.tune(sorted(shapes), path=path, out_dtype=out_dtype, **dict(form.options))
    caches.replace_rows({str(user_path(path).absolute()): cache})
    use_cache(model, path)
    return cache


def warm_up(model: nn.Module, m: Iterable[int], *, dtype: Any = None) -> None:
    """Compile and load the kernels for these token counts now, and not at their first use."""
    dtype, ms = dtype or _activation_dtype(model), list(m)
    with waiting(), torch.no_grad():
        for gemm, run in _gemms(model).items():
            if gemm.form.device.type == "meta":
                raise ArgumentError("some weights are not in memory; warm up before you offload")
            for tokens in ms:
                run(torch.zeros(tokens, gemm.sizes[0][0], dtype=dtype, device=gemm.form.device))
