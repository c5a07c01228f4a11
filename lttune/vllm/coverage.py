"""The log's line about a loaded model: how much of it runs on lttune, and on tuned plans."""

import os
from typing import Any

from torch import nn
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase

from lttune.core.dtypes import dtype_name
from lttune.runtime.caches import CACHE_VARIABLE, rows_of
from lttune.vllm import FLAG, listed, log, say_it_is_off
from lttune.vllm.choosing import SKIP_VARIABLE, is_named
from lttune.vllm.products import MOST_FP8_TOKENS, layers_of


def _why_none(has_fp8: bool, model_config: Any) -> str:
    if model_config.quantization == FLAG:
        return (
            f"no layer of {model_config.model} is left; see {SKIP_VARIABLE} and any warning above"
        )
    if has_fp8:
        return (
            f"without --quantization {FLAG}, fp8 layers run on it only where tuned, and no layer "
            f"of {model_config.model} is. Pass that flag, or run `lttune tune --dtype fp8` on this "
            f"GPU and name its cache in {CACHE_VARIABLE}"
        )
    form = model_config.quantization or dtype_name(model_config.dtype)
    return (
        f"it took no layer of {model_config.model} ({form}). It takes W8A8 layers, unless a "
        f"warning above rules them out. For a float or fp8 model, pass --quantization {FLAG}"
    )


def _warn_of_unknown_names(model: nn.Module, config: Any) -> None:
    prefixes = [vars(m).get("prefix") or vars(m).get("layer_name") for m in model.modules()]
    for entry in listed(SKIP_VARIABLE):
        if not any(is_named([entry], prefix, config) for prefix in filter(None, prefixes)):
            log.warning("%s names %s, but this GPU has no such layer", SKIP_VARIABLE, entry)


def report(model: nn.Module, vllm_config: Any, model_config: Any, cache: str) -> None:
    offered, rows, out_dtype = layers_of(model).values(), rows_of(cache), model_config.dtype
    products = {product for layer in offered for product in layer.lttune_products}
    has_rows = {product for product in products if product.is_tuned(rows, dtype_name(out_dtype))}
    tuned = [layer for layer in offered if has_rows.issuperset(layer.lttune_products)]
    running = {*tuned, *(layer for layer in offered if not layer.lttune_products[0].is_fp8)}
    # A speculative decoder's small model is often float, beside one that runs on lttune.
    is_draft = model_config.runner_type == "draft"
    if model_config.quantization == FLAG and vllm_config.quant_config and not is_draft:
        _warn_of_unknown_names(model, vllm_config.quant_config)
    if not running:
        if not is_draft:
            say_it_is_off(_why_none(bool(offered), model_config))
        return

    experts = {m for m in model.modules() if isinstance(m, RoutedExperts)}
    linear = {*running, *(m for m in model.modules() if isinstance(m, LinearBase))} - experts
    line = (
        f"{len(running & linear)} W8A8 linear layers run on lttune, of {len(linear)} in the model"
    )
    if experts:
        line += f", and {len(running & experts)} of its {len(experts)} layers of experts"
    line += f"; {len(tuned)} have tuned rows in {cache}"
    if any(layer.lttune_products[0].is_fp8 for layer in running):
        line += f". Its fp8 layers take steps of up to {MOST_FP8_TOKENS} tokens"
    if os.environ.get(CACHE_VARIABLE) and len(tuned) < len(offered):
        log.warning("%s. Run `lttune tune` for this model, on this GPU and with its --tp", line)
    else:
        log.info("%s", line)
