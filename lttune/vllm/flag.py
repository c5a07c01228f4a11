"""`--quantization lttune`: which checkpoints it takes, and who reads their description.

vLLM's own config class reads a quantised checkpoint, just as it would without the flag. So layers
are named, ignored, split and loaded in its way, and only their methods become ours.
"""

import copy
from importlib import import_module
from typing import Any

import torch
from vllm.model_executor.layers import quantization
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig

from lttune.core import checkpoint
from lttune.errors import FileError
from lttune.vllm import FLAG, attaching, hand_variables_on

# The methods whose fp8 or int8 layers hold no more than values and scales.
_METHODS = (checkpoint.METHOD, "fp8", "fbgemm_fp8", "modelopt", "quark")


def register() -> None:
    quantization.register_quantization_config(FLAG)(LttuneConfig)


def _refuse(form: str) -> FileError:
    return FileError(
        f"--quantization {FLAG} takes float, fp8 and int8 checkpoints, not {form}. "
        "Serve the model's float version, or leave the flag out"
    )


def _own_weights(section: dict[str, Any]) -> list[dict[str, Any]]:
    """The weights of those config_groups that only lttune reads rightly.

    vLLM shows us every quantised model's config, even without the flag, so this never raises.
    """
    groups = section.get("config_groups")
    return [
        weights
        for group in (groups.values() if isinstance(groups, dict) else ())
        if isinstance(group, dict) and isinstance(weights := group.get("weights"), dict)
        if weights.get("type") == checkpoint.OWN_TYPE
    ]


def _for_vllm(section: dict[str, Any]) -> dict[str, Any]:
    """Our own description as plain int8. A rotation travels in the one field that is free."""
    if own := _own_weights(section := copy.deepcopy(section)):
        described = checkpoint.Description.read(section)
        if "Conv1D" in described.targets or not described.is_original:
            raise _refuse("one whose tensors lttune.torch.save could not lay out as vLLM's are")
    for weights in own:
        rotation = weights.pop("rotation_block", None) or 0
        weights |= {"type": "int", "observer_kwargs": {"rotation_block": rotation}}
    return section


def _stock_method(section: dict[str, Any], hf_config: Any) -> str:
    """The one that vLLM would choose without us."""
    others = (name for name in quantization.QUANTIZATION_METHODS if name != FLAG)
    claims = (
        config.override_quantization_method(section, None, hf_config=hf_config)
        for config in map(quantization.get_quantization_config, others)
    )
    return str(next(filter(None, claims), section["quant_method"]))


def _check_formats(section: dict[str, Any]) -> bool:
    """Returns whether any layer is quantised."""
    from lttune.workloads.models.quantization import formats_of

    try:
        formats = formats_of(section)
    except ValueError as error:
        raise FileError(f"config.json: {error}") from None
    if foreign := [found.name for found in formats if not found.dtype]:
        raise _refuse(foreign[0])
    return bool(formats)


def _take_over(config: Any, takes_floats: bool) -> Any:
    hand_variables_on()
    with attaching():
        import_module("lttune.vllm.hooks").Takeover(config, True, takes_floats)
    return config


class LttuneConfig(QuantizationConfig):  # type: ignore[misc]  # vLLM is untyped here.
    """An instance describes a checkpoint of floats."""

    def __init__(self) -> None:
        super().__init__()
        _take_over(self, takes_floats=True)

    @classmethod
    def override_quantization_method(
        cls, hf_quant_cfg: dict[str, Any], user_quant: str | None, hf_config: Any = None
    ) -> str | None:
        """Nothing else reads our rotated checkpoints, so those need no flag."""
        if user_quant != FLAG and (user_quant or not _own_weights(hf_quant_cfg)):
            return None
        _check_formats(hf_quant_cfg)
        if (method := _stock_method(hf_quant_cfg, hf_config)) not in _METHODS:
            raise _refuse(method)
        return FLAG

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        stock = quantization.get_quantization_config(_stock_method(config, None))
        return _take_over(stock.from_config(_for_vllm(config)), not _check_formats(config))

    def get_quant_method(self, layer: Any, prefix: str) -> Any:
        from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod

        return UnquantizedLinearMethod() if isinstance(layer, LinearBase) else None

    def get_name(self) -> str:
        return FLAG

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float16, torch.float32]

    @classmethod
    def get_min_capability(cls) -> int:
        return 80

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []
