"""The linear layers of a model, on one of several GPUs.

A `Source` finds the model's files. One of three readers lists its layers, as a `Model`: the table
of families, its own library (transformers or diffusers), or the safetensors headers. Then each gets
the format that the checkpoint gives it, and all are filtered, split and fused alike.
"""

import warnings
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from lttune.core.checkpoint import SECTIONS
from lttune.core.dtypes import FP8
from lttune.core.problem import checked_size
from lttune.errors import ArgumentError, CacheWarning, FileError, SetupError
from lttune.workloads.models import names
from lttune.workloads.models.building import BuildError, built_model
from lttune.workloads.models.config import (
    MissingFieldError,
    Mixture,
    is_diffusers,
    library_of,
    mixture_of,
)
from lttune.workloads.models.families import is_covered, is_family
from lttune.workloads.models.family_layers import family_model
from lttune.workloads.models.formats import Format
from lttune.workloads.models.headers import header_model
from lttune.workloads.models.layer import Layer, Model, check_tp
from lttune.workloads.models.quantization import Quantization
from lttune.workloads.models.sources import Source, locate, preset_names

__all__ = ["Gemms", "model_gemms", "model_layers", "preset_names"]

_NO_TOWERS = ("text_config", "generation_config", *SECTIONS)
_MAX_NAMED_WEIGHTS = 5


class Gemms(NamedTuple):
    layers: list[Layer]  # One of each kind.
    apart: list[Layer]  # The siblings that `layers` has joined, as `convert` leaves them.
    routed: list[Layer]  # Those of them that are routed experts.
    mixture: Mixture | None  # If the config says.


def model_layers(
    name: str, tp: int = 1, lm_head: bool = False, separate: bool = False
) -> list[tuple[int, int]]:
    return [(layer.k, layer.n) for layer in model_gemms(name, tp, lm_head, separate).layers]


def model_gemms(
    name: str, tp: int, lm_head: bool, separate: bool, dtype: str | None = None
) -> Gemms:
    """What one of `tp` GPUs multiplies.

    `name` is a preset, a Hugging Face config.json, the folder of a model or of a pipeline, or its
    name on the hub. `dtype` takes the place of the checkpoint's.
    """
    first, *others = (_gemms(name, source, tp, lm_head, separate, dtype) for source in locate(name))
    layers = [layer for gemms in (first, *others) for layer in gemms.layers]
    return first._replace(layers=list(dict.fromkeys(layers)))


def _gemms(
    name: str, source: Source, tp: int, lm_head: bool, separate: bool, dtype: str | None
) -> Gemms:
    # Only lttune.torch runs diffusers' models, and it takes each of their layers whole and alone.
    is_plain = is_diffusers(source.fields)
    if is_plain and tp != 1:
        raise ArgumentError(
            f"{name} cannot be split by --tp, as lttune.torch converts no sharded layers"
        )
    try:
        quantization = Quantization(source)
        # Before the layers are read, which is slow, and fails for some packed weights.
        if dtype is None:
            _check_any_runs(name, quantization.formats)
        model = _read(source, lm_head)
    except ValueError as error:
        raise FileError(f"{source.label}: {error}") from None
    if tp != 1:
        _check_split(name, model, tp)
    wanted = _runnable(name, _wanted(name, model, quantization, lm_head), dtype)
    shares = [layer.share(tp) for layer in wanted]
    layers = _kinds(names.joined(shares, separate=separate or is_plain))
    alone = _kinds(names.joined(shares, separate=True)) if tp == 1 else []
    apart = [layer for layer in alone if layer not in layers and not names.is_routed(layer.name)]
    for layer in layers:
        _check_sizes(layer, source)
    routed = [layer for layer in layers if names.is_routed(layer.name) and not is_plain]
    return Gemms(layers, apart, routed, mixture_of(source.fields))


def _kinds(layers: Iterable[Layer]) -> list[Layer]:
    return list({(names.kind(x.name), x.k, x.n, x.format): x for x in layers}.values())


def _read(source: Source, lm_head: bool) -> Model:
    """Ask the first reader that can answer."""
    fields, towers = source.fields, _towers(source.fields)
    if not fields:
        return _from_headers(source, "it has no config.json")
    has_family = is_covered(fields) and not is_diffusers(fields)
    if has_family and (is_family(fields.get("model_type")) or not towers):
        try:
            return _from_family(source, lm_head, "give each as a config.json of its own")
        except MissingFieldError:
            # A text_config omits what equals its class's default, which transformers knows.
            if "text_config" not in fields:
                raise
    try:
        return _from_library(source)
    except (BuildError, SetupError) as error:
        if has_family:
            with suppress(MissingFieldError):
                return _from_family(source, lm_head, str(error))
        if isinstance(error, SetupError):
            raise SetupError(f"{source.label}: {error}") from None
        return _from_headers(source, str(error))


def _towers(fields: Mapping[str, Any]) -> list[str]:
    """The parts that a config describes beside its text_config."""
    parts = [key for key, value in fields.items() if isinstance(value, dict)]
    others = [key for key in parts if key.endswith("_config") and key not in _NO_TOWERS]
    return others if "text_config" in parts else []


def _from_family(source: Source, lm_head: bool, remedy: str) -> Model:
    model = family_model(source.fields, lm_head)
    if towers := _towers(source.fields):
        _warn(f"{source.label}: left out the towers ({', '.join(towers)}); {remedy}")
    return model


def _from_library(source: Source) -> Model:
    model = built_model(source.fields)
    if source.fields.get("auto_map"):
        _warn(
            f"{source.label} names code of its own, which is never run. These are the layers of "
            f"{library_of(source.fields)}' version of the model, which may differ"
        )
    return model


def _from_headers(source: Source, reason: str) -> Model:
    if not (tensors := source.tensors()):
        raise ValueError(
            f"{reason}, and there are no safetensors files to read in its place; "
            "give a folder that has them, or list the layers in a --shapes file"
        )
    model = header_model(tensors, source.fields)
    _warn(
        f"{source.label}: {reason}, so the layers are told by the names and shapes of its weights. "
        "Check them with `lttune shapes`"
    )
    return model


def _check_split(name: str, model: Model, tp: int) -> None:
    if model.unsplittable:
        raise ArgumentError(
            f"{name} cannot be split by --tp, as {model.unsplittable}; "
            "list one GPU's layers in a --shapes file"
        )
    check_tp(name, model.layers, tp)
    if model.has_unplanned_experts:
        _warn(
            f"{name}: the model's plan does not say how experts are split, so each is divided as "
            "an MLP is. With expert parallelism they keep the shapes that they have without --tp"
        )


def _wanted(name: str, model: Model, quantization: Quantization, lm_head: bool) -> list[Layer]:
    """The quantised layers, with their formats. Warns of those that the user would miss."""
    routers = names.routers([*(layer.name for layer in model.layers), *model.unread])
    unread = [key for key in model.unread if key not in routers and quantization.format_of(key)]
    if unread:
        _warn(
            f"{name}: left out weights that are no plain linear layers: {_listed(unread)}. "
            "`lttune capture` shows how a running model multiplies them"
        )
    asked = [
        layer
        for layer in model.layers
        if layer.name not in routers and (lm_head or not layer.is_head)
    ]
    layers = [replace(x, format=found) for x in asked if (found := quantization.format_of(x.name))]
    if not layers:
        but = "that its quantization_config quantises" if asked else "besides any head"
        raise FileError(f"{name} has no linear layers {but}")
    if lm_head and not any(layer.is_head for layer in layers):
        why = (
            "the quantization_config ignores it" if any(x.is_head for x in asked) else "none found"
        )
        _warn(f"{name}: --lm-head adds no output head: {why}")
    return layers


def _runnable(name: str, layers: list[Layer], dtype: str | None) -> list[Layer]:
    """The layers as they are tuned. Only of fp8 ones do the checkpoint's scales and bias count."""
    foreign = [layer for layer in layers if not layer.format.dtype]
    if dtype is None:
        _check_any_runs(name, [layer.format for layer in layers])
    if foreign:
        what = "left out" if dtype is None else "tuning, as --dtype asks,"
        _warn(
            f"{name}: {what} layers that are quantised as {_named(x.format for x in foreign)}, "
            f"which lttune does not run: {_listed(layer.name for layer in foreign)}"
        )
    tuned = []
    for layer in layers:
        if layer.format.dtype == FP8 and dtype in (None, FP8):
            tuned.append(layer)
        elif chosen := dtype or layer.format.dtype:
            tuned.append(replace(layer, format=Format(chosen), has_bias=False))
    if any(len(set(layer.format.scales)) > 1 for layer in tuned):
        _warn(
            f"{name} mixes scales for a tensor with scales for each row. That runs as --scales "
            "row, but the vLLM plug-in leaves such layers to vLLM"
        )
    return tuned


def _check_any_runs(name: str, formats: list[Format]) -> None:
    if formats and not any(found.dtype for found in formats):
        raise FileError(
            f"{name} is quantised as {_named(formats)}, which lttune does not run, so no tuned row "
            "would be used. To tune for an int8 version of the model, pass --dtype int8"
        )


def _named(formats: Iterable[Format]) -> str:
    return " and as ".join(dict.fromkeys(found.name for found in formats))


def _check_sizes(layer: Layer, source: Source) -> None:
    try:
        checked_size("K", layer.k)
        checked_size("N", layer.n)
    except ArgumentError as error:
        raise FileError(
            f"{source.label}: {layer.name} is empty or too large ({error}); check the sizes"
        ) from None


def _listed(weights: Iterable[str]) -> str:
    kinds = list(dict.fromkeys(map(names.kind, weights)))
    more = len(kinds) - _MAX_NAMED_WEIGHTS
    return ", ".join(kinds[:_MAX_NAMED_WEIGHTS]) + (f" and {more} more" if more > 0 else "")


def _warn(message: str) -> None:
    warnings.warn(message, CacheWarning, stacklevel=4)
