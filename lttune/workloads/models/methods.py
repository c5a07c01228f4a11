"""Which format each `quant_method` gives to which layers. A malformed config raises ValueError."""

import json
from collections.abc import Callable, Mapping
from typing import Any

from lttune.core.dtypes import FP8
from lttune.workloads.models.formats import (
    FP8_ROW,
    FP8_TENSOR,
    INT8,
    ROW,
    TENSOR,
    Format,
    Operand,
    foreign,
    format_of,
)

Section = Mapping[str, Any]
# By the entries of a Selection. Layers with FLOATS, like those that no entry names, are left alone.
Targets = dict[str, Format]
FLOATS = Format("floats")

_EVERY_LAYER = "Linear"
_ALL_BUT_THE_HEAD = {"lm_head": FLOATS}
_SCALES = {
    **dict.fromkeys(("tensor", "per_tensor", "PerTensor"), TENSOR),
    **dict.fromkeys(("channel", "token", "per_channel", "PerRow"), ROW),
}
_COMPRESSED_TENSORS_PRESETS = {
    "W8A8": INT8,
    "INT8": INT8,
    "FP8": FP8_TENSOR,
    "FP8_DYNAMIC": FP8_ROW,
}
_MODELOPT_ALGORITHMS = {
    "FP8": FP8_TENSOR,
    "FP8_PER_CHANNEL_PER_TOKEN": FP8_ROW,
    "INT8": INT8,
    "W8A8_SQ_PER_CHANNEL": INT8,
}


def checked_object(value: Any, what: str) -> Section:
    if value is not None and not isinstance(value, dict):
        raise ValueError(f"{what} is {json.dumps(value):.40}; it must be an object")
    return value or {}


def checked_names(value: Any, what: str) -> list[str]:
    listed = value or []
    if not isinstance(listed, list) or not all(isinstance(name, str) for name in listed):
        raise ValueError(f"{what} in the quantization_config must be a list of names")
    return listed


def _part(section: Section, key: str) -> Section:
    return checked_object(section.get(key), f"{key} in the quantization_config")


def _scales(word: Any) -> str:
    return _SCALES.get(str(word), str(word))


def _compressed_tensors(section: Section) -> Targets:
    if (storage := _part(section, "sparsity_config").get("format", "dense")) != "dense":
        return {_EVERY_LAYER: foreign(f"compressed-tensors with {storage} weights")}
    targets: Targets = {}
    for name, group in (groups := _part(section, "config_groups")).items():
        if isinstance(group, list):
            found = _COMPRESSED_TENSORS_PRESETS.get(name.upper())
            listed, found = group, found or foreign(f"compressed-tensors {name}")
        else:
            fields = _part(groups, name)
            listed, found = fields.get("targets", []), _group_format(fields)
        if not listed:
            raise ValueError(f"{name} in the quantization_config must list its targets")
        targets |= dict.fromkeys(checked_names(listed, "targets"), found)
    # Where several patterns match, the library takes the first by the alphabet.
    return {target: targets[target] for target in sorted(targets)}


def _group_format(group: Section) -> Format:
    def operand(fields: Section) -> Operand:
        bits = str(fields.get("num_bits", 8)).removesuffix(".0")
        dtype = f"{fields.get('type', 'int')}{bits}".removeprefix("lttune-")
        size = fields.get("group_size")
        implied = "tensor" if size is None else "channel" if size == -1 else "group"
        return Operand(
            {"float8": FP8}.get(dtype, dtype), _scales(fields.get("strategy") or implied)
        )

    weights, inputs = _part(group, "weights"), _part(group, "input_activations")
    if not weights:
        return FLOATS
    found = format_of("compressed-tensors", operand(weights), operand(inputs) if inputs else None)
    if found.dtype and not weights.get("symmetric", True):
        return foreign("compressed-tensors with asymmetric weights")
    return found


def _fp8(section: Section) -> Targets:
    weights = Operand(FP8, "block" if section.get("weight_block_size") else TENSOR)
    inputs = Operand(FP8, TENSOR if section.get("activation_scheme") == "static" else ROW)
    return _ALL_BUT_THE_HEAD | {_EVERY_LAYER: format_of("fp8", weights, inputs)}


def _modelopt(section: Section) -> Targets:
    def of(fields: Section) -> Format:
        # Without an algorithm, only the KV cache is quantised.
        if not (algorithm := str(fields.get("quant_algo") or "").upper()):
            return FLOATS
        return _MODELOPT_ALGORITHMS.get(algorithm) or foreign(f"modelopt {algorithm}")

    if layers := _part(section, "quantized_layers"):
        return {name: of(_part(layers, name)) for name in layers}
    if "quant_algo" not in section:
        return _compressed_tensors(section)
    return _ALL_BUT_THE_HEAD | {_EVERY_LAYER: of(section)}


def _quark(section: Section) -> Targets:
    def operand(fields: Any) -> Operand:
        if isinstance(fields, list):
            return Operand("twice quantised", TENSOR)
        dtype = str(checked_object(fields, "a tensor in the quantization_config").get("dtype"))
        return Operand({"fp8_e4m3": FP8}.get(dtype, dtype), _scales(fields.get("qscheme")))

    def of(fields: Section) -> Format:
        weights, inputs = fields.get("weight"), fields.get("input_tensors")
        if not weights:
            return FLOATS
        return format_of("quark", operand(weights), operand(inputs) if inputs else None)

    targets = {_EVERY_LAYER: of(_part(section, "global_quant_config"))}
    for layers in _part(section, "layer_type_quant_config"), _part(section, "layer_quant_config"):
        targets |= {name: of(_part(layers, name)) for name in layers}
    return targets


def _torchao(section: Section) -> Targets:
    def of(config: Section) -> Format:
        name = str(config.get("_type"))
        # Early configs spell the class as a function: int8_dynamic_activation_int8_weight.
        word = name.lower().replace("_", "").removesuffix("config")
        if word == "int8dynamicactivationint8weight":
            return INT8
        if word != "float8dynamicactivationfloat8weight":
            return foreign(f"torchao {name}") if config else FLOATS
        given = _part(config, "_data").get("granularity") or {}
        pair = given if isinstance(given, list) else [given]  # The activations', then the weights'.
        inputs, weights = (
            Operand(FP8, _scales(checked_object(one, "granularity").get("_type", TENSOR)))
            for one in (pair[0], pair[-1])
        )
        return format_of("torchao", weights, inputs)

    if isinstance(name := section.get("quant_type"), str):
        return {_EVERY_LAYER: of({"_type": name})}
    if not (config := _part(_part(section, "quant_type"), "default")):
        return {_EVERY_LAYER: foreign("torchao")}
    data = _part(config, "_data")
    layers = _part(data, "fqn_to_config") or _part(data, "module_fqn_to_config")
    if not layers:
        return {_EVERY_LAYER: of(config)}
    return {_EVERY_LAYER if key == "_default" else key: of(_part(layers, key)) for key in layers}


_METHODS: dict[str, Callable[[Section], Targets]] = {
    "compressed-tensors": _compressed_tensors,
    "sparseml": _compressed_tensors,
    "fp8": _fp8,
    "fbgemm-fp8": lambda _: _ALL_BUT_THE_HEAD | {_EVERY_LAYER: FP8_ROW},
    "modelopt": _modelopt,
    "quark": _quark,
    "torchao": _torchao,
}


def targets_of(method: str, section: Section) -> Targets:
    key = "modelopt" if method.startswith("modelopt") else method.replace("_", "-")
    return _METHODS[key](section) if key in _METHODS else {_EVERY_LAYER: foreign(method)}
