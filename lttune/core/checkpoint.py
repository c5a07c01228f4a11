"""The compressed-tensors format: the `quantization_config` of a config.json, read and written."""

import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from lttune.core.scheme import ROTATIONS, Scheme
from lttune.errors import Error, FileError

METHOD = "compressed-tensors"
SECTIONS = ("quantization_config", "compression_config")  # The second is its early name.
_IS_ORIGINAL = "save_original_format"
# Of int8 and of fp8, so that a scheme's `fp8` picks one.
_TYPES, _FORMATS = ("int", "float"), ("int-quantized", "float-quantized")
# The weights' type in a file that only lttune reads rightly. Other readers skip a field that they
# do not know, and transformers even an unknown method, but all of them refuse an unknown type.
OWN_TYPE = "lttune-int"
# The weights that a reader may take with config.json, and ModelOpt's description of them.
WEIGHT_FILES = re.compile(
    r"((diffusion_)?pytorch_)?model([.-].*)?\.(safetensors|bin)(\.index(\..+)?\.json)?"
    r"|hf_quant_config\.json"
)
# What the files may hold for a layer besides its weights' scales, and in which dtype.
LAYER_TERMS = {"input_scale": "float32", "input_zero_point": "int8", "rotation_block": "int32"}


@contextmanager
def about(name: str) -> Iterator[None]:
    """Errors then say which layer or tensor they are about."""
    try:
        yield
    except Error as error:
        raise FileError(f"{name}: {error}") from None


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
        _require("fp8 activations", {"type": "int", **inputs}, type=("float",), symmetric=(True,))
    _require("a group", group, output_activations=(None,))
    per_tensor = not static and inputs.get("strategy") != "token"
    asymmetric = not inputs.get("symmetric", True)
    return Scheme(static, per_tensor, asymmetric, weights.get("rotation_block") or 0, fp8)


class Layer(NamedTuple):
    """What a config may call a layer."""

    names: Collection[str]  # In the model, and in the files.
    classes: Collection[str]

    def among(self, targets: Collection[str]) -> list[str]:
        """As in compressed-tensors, a name goes before a pattern, and a pattern before a class."""
        patterns = sorted(target for target in targets if target.startswith("re:"))
        return [
            *(target for target in targets if target in self.names),
            *(p for p in patterns if any(re.match(p.removeprefix("re:"), n) for n in self.names)),
            *(target for target in targets if target in self.classes),
        ]


def _listed(holder: Any, field: str) -> list[str]:
    """A field that lists layers."""
    names = holder.get(field) or []
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise FileError(f"its config's {field} must list layers, not be {names!r}")
    for pattern in (name for name in names if name.startswith("re:")):
        try:
            re.compile(pattern.removeprefix("re:"))
        except re.error as error:
            raise FileError(f"{pattern!r} is not a regular expression: {error}") from None
    return names


class Transform(NamedTuple):
    """A Hadamard rotation that is not folded into the weights, and so must run with some layers."""

    name: str  # Under which each of them stores its matrix.
    of_input: bool  # Else of the output.
    targets: list[str]
    ignore: list[str]
    size: int | None  # Of its blocks, unless it takes whole rows.
    inverse: bool
    is_random: bool
    is_permuted: bool

    def runs_with(self, layer: Layer) -> bool:
        return bool(layer.among(self.targets)) and not layer.among(self.ignore)


def transforms_of(config: Mapping[str, Any]) -> list[Transform]:
    found = []
    for name, group in ((config.get("transform_config") or {}).get("config_groups") or {}).items():
        _require("a transform", group, requires_grad=(False,))
        for use in group.get("apply") or []:
            if (place := use.get("location")) not in ("weight_input", "weight_output"):
                _require("a transform", {"location": place}, location=("input", "output"))
                _require("a transform", group, type=("hadamard", "random-hadamard"))
                layers = _listed(use, "targets"), _listed(use, "ignore")
                kind = use.get("inverse"), group["type"] != "hadamard", group.get("randomize")
                how = group.get("head_dim"), *map(bool, kind)
                found.append(Transform(f"{name}_{place}", place == "input", *layers, *how))
    return found


def section_of(fields: Mapping[str, Any]) -> Any:
    """What the fields of a config.json say of its quantisation, if anything."""
    for holder in fields, fields.get("text_config") or {}:
        for name in SECTIONS:
            if section := holder.get(name):
                return section
    return {}


class Description(NamedTuple):
    """How the layers that have scales in the files quantise their inputs."""

    targets: dict[str, Scheme]
    transforms: list[Transform]
    is_original: bool  # Whether the tensors lie as in the model's published files.
    is_ours: bool

    @property
    def names(self) -> set[str]:
        """Those that may be a layer's."""
        named = chain(self.targets, *(each.targets + each.ignore for each in self.transforms))
        return {name for name in named if "." in name and not name.startswith("re:")}

    @classmethod
    def read(cls, config: Any) -> "Description":
        if not config:
            return cls({}, [], True, False)
        _require("a checkpoint", config, quant_method=(METHOD,), kv_cache_scheme=(None,))
        _require("sparsity", config.get("sparsity_config") or {}, format=("dense",))
        if "quantization_config" in config:  # Early writers nested it.
            return cls.read(config["quantization_config"])
        targets: dict[str, Scheme] = {}
        for group in (groups := (config.get("config_groups") or {}).values()):
            scheme = scheme_of(group)
            stored = {"format": group.get("format") or config.get("format", "dense")}
            _require("a checkpoint", stored, format=(*_FORMATS, "naive-quantized", "dense"))
            if not _listed(group, "targets"):
                raise FileError("each of its config_groups must list its targets")
            targets |= dict.fromkeys(group["targets"], scheme)
        if not targets:
            raise FileError("its quantization_config has no config_groups")
        is_ours = any(group["weights"].get("type") == OWN_TYPE for group in groups)
        return cls(targets, transforms_of(config), config.get(_IS_ORIGINAL) is not False, is_ours)

    def scheme_for(self, layer: Layer) -> Scheme:
        found = layer.among(self.targets)
        if not found and len(set(self.targets.values())) > 1:
            raise FileError("it has scales, but is the target of none of the config_groups")
        return self.targets[(found or list(self.targets))[0]]

    def check_files(self, scaled: Collection[str]) -> None:
        """`scaled` are the keys of the weights that have scales."""
        if scaled and not self.targets:
            raise FileError(
                f"{min(scaled)} has scales, but config.json has no quantization_config; lttune "
                "reads compressed-tensors, and not such formats as ModelOpt's hf_quant_config.json"
            )
        if not scaled and self.targets:
            raise FileError("it has a quantization_config, but its files hold no weight_scale")
        if not scaled:
            raise FileError("it is not quantised; open it with from_pretrained, and call convert")

    def is_term(self, key: str, scaled: Collection[str]) -> bool:
        """Whether a tensor of the files tells how to quantise, and is none of the model's own."""
        *_, owner, name = ["", *key.split(".")]
        is_term = re.sub("_scale$|_zero_point$", "", key) in scaled or name in LAYER_TERMS
        return key not in scaled and (is_term or any(owner == t.name for t in self.transforms))


def term_keys(key: str, stored: Collection[str]) -> list[str]:
    """Of a weight's scales and its LAYER_TERMS. Experts may have one rotation_block together."""
    layer = key.rpartition(".")[0]
    shared = re.sub(r"\.\d+\.\w+$", "", layer)
    others = (f"{layer if f'{layer}.{t}' in stored else shared}.{t}" for t in LAYER_TERMS)
    return [f"{key}_scale", *others]


def check_folder(folder: Path, variant: str | None) -> None:
    """Refuse one in which a new checkpoint would be misread, or would have another misread."""
    if (folder / "adapter_config.json").exists():
        raise FileError(f"{folder} holds an adapter, which readers would add; use another folder")
    for path in folder.glob("*model*") if variant else ():
        if WEIGHT_FILES.fullmatch(path.name) and f".{variant}" not in path.name:
            raise FileError(f"a variant cannot share config.json with {path}; use another folder")


def written(
    targets: dict[Scheme, list[str]], ignore: list[str], ours_only: bool, is_original: bool
) -> dict[str, Any]:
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
        **({} if is_original else {_IS_ORIGINAL: False}),
    }
