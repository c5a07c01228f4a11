"""Which of a model's layers run on lttune."""

from functools import cache
from typing import Any

from vllm.model_executor.layers.fused_moe import RoutedExperts, UnquantizedFusedMoEMethod
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.quantization.compressed_tensors.schemes import (
    CompressedTensorsW8A8Int8,
)

from lttune.core.problem import checked_size
from lttune.errors import ArgumentError
from lttune.ops.arguments import check_int8_sums
from lttune.vllm import experts, listed, log
from lttune.vllm.linear import LttuneLinearMethod
from lttune.vllm.method import FLOAT_METHODS
from lttune.workloads.models import names
from lttune.workloads.models.selection import Selection

SKIP_VARIABLE = "LTTUNE_SKIP"


@cache
def decline(layers: str, cause: str) -> None:
    """vLLM asks for each layer, and one warning will do."""
    log.warning("lttune leaves %s to vLLM's own kernel: %s", layers, cause)


def is_named(entries: list[str], prefix: str, config: Any) -> bool:
    """vLLM joins some layers, such as q, k and v. Naming one of them names them all."""
    parent, dot, own = prefix.rpartition(".")
    parts = [own, *config.packed_modules_mapping.get(own, ())]
    try:
        named = Selection(dict.fromkeys(entries, True), blocks=True)
    except ValueError as error:
        raise ArgumentError(f"{SKIP_VARIABLE}: {error}") from None
    return any(named.get(f"{parent}{dot}{part}") for part in parts)


def method_for(config: Any, layer: Any, prefix: str, takes_fp8: bool, takes_floats: bool) -> Any:
    """Ours around the one that the checkpoint's own config gives, or just that."""
    stock = type(config).get_quant_method(config, layer, prefix)
    if isinstance(layer, RoutedExperts):
        stock = stock or UnquantizedFusedMoEMethod(layer.moe_config)
    # Where a checkpoint has transforms, vLLM runs them around an inner method.
    inner = getattr(stock, "quant_method", stock)
    if (rotation := _stored_rotation(config, layer, prefix, inner)) is None:
        is_float = isinstance(inner, FLOAT_METHODS)
        is_layer = isinstance(layer, LinearBase | RoutedExperts) and not names.is_head(prefix)
        is_wanted = takes_floats and not names.may_be_router(prefix) if is_float else takes_fp8
        if not (is_layer and is_wanted) or is_named(listed(SKIP_VARIABLE), prefix, config):
            return stock

    are_experts = isinstance(layer, RoutedExperts)
    if cause := experts.objection(layer) if are_experts else _objection(layer):
        if rotation:
            raise ArgumentError(f"only lttune runs the rotated {prefix}, but {cause}")
        decline("experts" if are_experts else "a layer", cause)
        return stock
    ours = (experts.LttuneExpertsMethod if are_experts else LttuneLinearMethod)(inner, rotation)
    if inner is stock:
        return ours
    stock.quant_method = ours
    return stock


def _stored_rotation(config: Any, layer: Any, prefix: str, method: Any) -> int | None:
    """None unless the layer is compressed-tensors' W8A8 int8."""
    if isinstance(getattr(layer, "scheme", None), CompressedTensorsW8A8Int8):
        weights = config.get_scheme_dict(layer, prefix)["weights"]
    elif type(method).__name__ == "CompressedTensorsW8A8Int8MoEMethod":
        weights = method.weight_quant
    else:
        return None
    return int((weights.observer_kwargs or {}).get("rotation_block", 0))


def _objection(layer: Any) -> str:
    is_symmetric = getattr(getattr(layer, "scheme", None), "input_symmetric", True)
    k = getattr(layer, "input_size_per_partition", getattr(layer, "input_size", 1))
    try:
        check_int8_sums(checked_size("K", k), has_zero_points=not is_symmetric)
    except ArgumentError as error:
        return str(error)
    return ""
