"""The `quantization_config` of a checkpoint's config.json, read and written."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn

from lttune.core.scheme import ROTATIONS, Scheme
from lttune.errors import FileError
from lttune.torch.layers import experts
from lttune.torch.layers.replacing import is_conv1d

METHOD = "compressed-tensors"
# Of int8 and of fp8, so that a scheme's `fp8` picks one.
_TYPES, _FORMATS = ("int", "float"), ("int-quantized", "float-quantized")
# The weights' type in a file that only lttune reads rightly. Other readers skip a field that they
# do not know, and transformers even an unknown method, but all of them refuse an unknown type.
OWN_TYPE = "lttune-int"


def _require(part: str, given: Mapping[str, Any], **allowed: tuple[Any, ...]) -> None:
    """The first allowed value of a field is the format's default."""
    for name, values in allowed.items():
        if given.get(name, values[0]) not in values:
            raise FileError(f"lttune runs W8A8 models, not {part} with {name}={given[name]!r}")


def scheme_of(group: Any) -> Scheme:
    """The scheme of one of the `config_groups`. One that lttune cannot run is refused by name."""
    if not isinstance(group, Mapping):
        raise FileError(f"a config group must give weights and input_activations, not be {group!r}")
    weights, inputs = group.get("weights"), group.get("input_activations")
    if not weights:
        raise FileError("lttune runs W8A8 models, not a group whose weights are floats")
    both = {"num_bits": (8,), "group_size": (None, -1), "block_structure": (None,)}
    _require("weights", weights, type=(*_TYPES, OWN_TYPE), **both)
    _require("weights", weights, strategy=(None, "channel", "tensor"), symmetric=(True,))
    _require("weights", weights, dynamic=(False,), rotation_block=(None, *ROTATIONS[1:]))
    if not inputs:
        raise FileError("lttune runs W8A8 models, not W8A16, which has no input_activations")
    fp8 = weights.get("type") == "float"
    _require("activations", inputs, type=(_TYPES[fp8],), dynamic=(False, True), **both)
    if static := not inputs.get("dynamic"):
        _require("static activations", inputs, strategy=(None, "tensor"))
    _require("activations", inputs, strategy=(None, "tensor", "token"), symmetric=(True, False))
    if fp8:
        _require(
            "fp8 activations", {"type": "int"} | dict(inputs), type=("float",), symmetric=(True,)
        )
    _require("a group", group, output_activations=(None,))
    per_tensor = not static and inputs.get("strategy") != "token"
    asymmetric = not inputs.get("symmetric", True)
    return Scheme(static, per_tensor, asymmetric, weights.get("rotation_block") or 0, fp8)


def _matches(target: str, name: str, module: nn.Module) -> bool:
    if target.startswith("re:"):
        try:
            return re.match(target.removeprefix("re:"), name) is not None
        except re.error as error:
            raise FileError(f"{target!r} is not a regular expression: {error}") from None
    return target == name or any(target == base.__name__ for base in type(module).__mro__)


@dataclass(frozen=True)
class Description:
    """Which layers of a checkpoint are int8, and with which scheme."""

    targets: dict[str, Scheme]
    ignore: list[str]
    covers_conv1d: bool  # compressed-tensors passes over such a layer, even if it is named.

    @classmethod
    def read(cls, config: Mapping[str, Any]) -> "Description":
        _require("a checkpoint", config, quant_method=(METHOD,))
        config = config.get("quantization_config", config)  # Early writers nested it.
        groups = list((config.get("config_groups") or {}).values())
        schemes = [scheme_of(group) for group in groups]
        if not groups:
            raise FileError("its quantization_config has no config_groups")
        for group in groups:
            if not isinstance(group.get("targets"), list):
                raise FileError("each of its config_groups must list its targets")
            stored = {"format": group.get("format") or config.get("format", "dense")}
            _require("a checkpoint", stored, format=(*_FORMATS, "naive-quantized"))
        _require("a checkpoint", config, kv_cache_scheme=(None,), transform_config=(None, {}))
        _require("sparsity", config.get("sparsity_config") or {}, format=("dense",))
        targets = {t: s for group, s in zip(groups, schemes, strict=True) for t in group["targets"]}
        is_ours = any(group["weights"].get("type") == OWN_TYPE for group in groups)
        return cls(targets, config.get("ignore") or [], is_ours)

    def scheme_for(self, name: str, module: nn.Module) -> Scheme | None:
        if experts.are_experts(module):
            return self._scheme_of_experts(name)
        if not (isinstance(module, nn.Linear) or (self.covers_conv1d and is_conv1d(module))):
            return None
        if any(_matches(target, name, module) for target in self.ignore):
            return None
        # As in compressed-tensors, a name goes before a pattern, and a pattern before a class.
        found = [target for target in self.targets if _matches(target, name, module)]
        found.sort(key=lambda target: (target != name, not target.startswith("re:"), target))
        return self.targets[found[0]] if found else None

    def _scheme_of_experts(self, name: str) -> Scheme | None:
        """A checkpoint knows them as linear layers, and the first stands for all."""
        if name in self.ignore:
            return None
        scheme = self.scheme_for(f"{name}.0.gate_proj", nn.Linear(1, 1, device="meta"))
        if scheme and scheme != Scheme(rotation=scheme.rotation):
            raise FileError(f"{name} must be int8, with a symmetric dynamic scale for each token")
        return scheme


def written(targets: dict[Scheme, list[str]], ignore: list[str], ours_only: bool) -> dict[str, Any]:
    def group(scheme: Scheme) -> dict[str, Any]:
        eight_bits = {"num_bits": 8, "type": _TYPES[scheme.fp8]}
        weights = eight_bits | {"strategy": "channel", "symmetric": True, "dynamic": False}
        weights |= {"type": OWN_TYPE} if ours_only or scheme.rotation else {}
        weights |= {"rotation_block": scheme.rotation} if scheme.rotation else {}
        strategy = "tensor" if scheme.static or scheme.per_tensor else "token"
        inputs = {"strategy": strategy, "symmetric": not scheme.asymmetric}
        inputs |= eight_bits | {"dynamic": not scheme.static}
        group = {"targets": targets[scheme], "format": _FORMATS[scheme.fp8]}
        return group | {"weights": weights, "input_activations": inputs}

    formats = {_FORMATS[scheme.fp8] for scheme in targets}
    return {
        "quant_method": METHOD,
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "quantization_status": "compressed",
        "config_groups": {f"group_{index}": group(s) for index, s in enumerate(targets)},
        "ignore": ignore,
    }
