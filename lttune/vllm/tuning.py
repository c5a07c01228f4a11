"""A server's own cache, which it tunes as it first starts with a layer on a GPU.

All int8 plans give the same bits, so whatever happens here changes only the speed.
"""

import os
import time
import warnings
from collections.abc import Collection
from pathlib import Path
from typing import Any

from filelock import FileLock
from platformdirs import user_cache_dir
from torch import nn

from lttune.cache.entry import Settings
from lttune.cache.lookup import Cache, load
from lttune.cache.writing import CacheFile
from lttune.core.dtypes import dtype_name
from lttune.cuda import driver
from lttune.errors import ArgumentError
from lttune.runtime import caches
from lttune.tuning.options import Options
from lttune.tuning.sweep import run_sweep
from lttune.vllm import log
from lttune.vllm.products import INT8_OPS, Product, layers_of

_BUDGET_VARIABLE, _USUAL_BUDGET_S = "LTTUNE_TUNE_SECONDS", 20
_MOST_TOKENS = 8192


def tuned_cache(model: nn.Module, vllm_config: Any, model_config: Any) -> str:
    """The name of the cache that the layers use from now on."""
    if given := os.environ.get(caches.CACHE_VARIABLE):
        return given
    layers = [layer for layer in layers_of(model).values() if hasattr(layer, "lttune_cache")]
    if not layers:
        return ""
    path, budget_s = Path(user_cache_dir("lttune"), "vllm.csv").absolute(), _budget_s()
    products = {product for layer in layers for product in layer.lttune_products}
    caches.replace_rows({str(path): Cache()})
    try:
        _tune(path, products, _token_counts(vllm_config), dtype_name(model_config.dtype), budget_s)
    except Exception as error:  # Nothing here may stop a server.
        log.warning(
            "lttune cannot tune into %s, and tries again at its next start: %s", path, error
        )
    for layer in layers:
        layer.lttune_cache = str(path)
    return str(path)


def _budget_s() -> float:
    given = os.environ.get(_BUDGET_VARIABLE, "").strip() or str(_USUAL_BUDGET_S)
    if not (given.isascii() and given.isdecimal() and len(given) < 6):
        raise ArgumentError(f"{_BUDGET_VARIABLE} must be from 0 to 99999, not {given!r}")
    return int(given)


def _token_counts(vllm_config: Any) -> set[int]:
    """Those of the CUDA graphs, and every doubling up to the longest prefill."""
    most = min(vllm_config.scheduler_config.max_num_batched_tokens, _MOST_TOKENS)
    doublings = (2**power for power in range(most.bit_length()))
    return {*doublings, *(vllm_config.compilation_config.cudagraph_capture_sizes or ())}


def _untuned(path: Path, products: Collection[Product], out_dtype: str) -> list[Product]:
    """Reads the file anew. It may hold other GPUs' rows too, which are no cause for a warning."""
    gpu = driver.current_gpu().name
    rows = Cache(row for row in (load(path) if path.exists() else ()) if row.origin.gpu == gpu)
    caches.replace_rows({str(path): rows})
    return [product for product in products if not product.is_tuned(rows, out_dtype)]


def _tune(
    path: Path, products: Collection[Product], tokens: set[int], out_dtype: str, budget_s: float
) -> None:
    if not _untuned(path, products, out_dtype) or not budget_s:
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    # One rank or replica tunes, and the others wait for its rows.
    with FileLock(path.with_suffix(".tuning"), timeout=3 * budget_s):
        if not (untuned := _untuned(path, products, out_dtype)):
            return
        file, started = CacheFile(path), time.monotonic()
        log.info(
            "lttune tunes %d kinds of layer on this GPU, for up to %d s", len(untuned), budget_s
        )
        shapes = [product.shape(count) for product in untuned for count in tokens]
        options = Options(
            Settings(),
            INT8_OPS,
            out_dtype,
            constant_weights=True,
            devices=[driver.current_gpu().index],
            deadline=started + budget_s,
            needs_idle_gpu=True,
        )
        with warnings.catch_warnings(record=True):  # They advise on the flags of `lttune tune`.
            warnings.simplefilter("always")
            rows = run_sweep(shapes, None, options)
        file.append(rows)
    log.info(
        "lttune tuned %d of %d shapes in %.0f s", len(rows), len(shapes), time.monotonic() - started
    )
    _untuned(path, products, out_dtype)
