"""Tuning and warming up the layers of a converted model."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from lttune.cache.lookup import Cache
from lttune.errors import ArgumentError
from lttune.runtime import caches
from lttune.torch.layer import FilePath, Int8Linear
from lttune.tuning import api
from lttune.workloads.grids import paddle_ms


def _layers(model: nn.Module) -> list[Int8Linear]:
    if not (layers := [module for module in model.modules() if isinstance(module, Int8Linear)]):
        raise ArgumentError("model has no Int8Linear layer; call lttune.torch.convert first")
    return layers


def _activation_dtype(model: nn.Module) -> Any:
    return next((p.dtype for p in model.parameters() if p.is_floating_point()), torch.bfloat16)


def tune(
    model: nn.Module, path: FilePath, *, m: Iterable[int] | None = None, dtype: Any = None
) -> Cache:
    """Tune a converted model's layers on the current GPU into `path`, and make them use it.

    `m` lists the token counts, by default 37 from 1 to 32768; those in `path` are skipped.
    `dtype` is that of the activations, by default that of the model's parameters.
    """
    layers, ms = _layers(model), paddle_ms() if m is None else list(m)
    sizes = {(layer.in_features, layer.out_features) for layer in layers}
    cache = api.tune(
        [(tokens, k, n) for k, n in sizes for tokens in ms],
        path=path,
        op="gemm_dequant",
        out_dtype=dtype or _activation_dtype(model),
        constant_weights=True,
    )
    caches.replace_rows({str(Path(path).absolute()): cache})
    for layer in layers:
        layer.cache = str(Path(path).absolute())
    return cache


def warm_up(model: nn.Module, m: Iterable[int], *, dtype: Any = None) -> None:
    """Compile and load the kernels for these token counts now, and not at their first use."""
    dtype, ms = dtype or _activation_dtype(model), list(m)
    kinds = {(each.weight.shape, each.weight.device, each.cache): each for each in _layers(model)}
    for layer in kinds.values():
        for tokens in ms:
            layer(layer.weight.new_zeros((tokens, layer.in_features), dtype=dtype))
