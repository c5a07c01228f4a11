"""The plug-in by which `from_pretrained` reads 8-bit weights as they are.

transformers builds the model without memory, lets this prepare its layers, and then finds, renames
and places the weights of every shard as it does for any model. Their scales are read here. A layer
is quantised if the files have its scales, whatever the config's `ignore` or status say.
"""

from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming
from transformers.integrations.accelerate import accelerate_dispatch
from transformers.modeling_utils import load_state_dict
from transformers.quantizers import HfQuantizer
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from lttune.core.checkpoint import Description, about, term_keys
from lttune.errors import FileError
from lttune.torch import terms
from lttune.torch.checkpoints import adopting, layout, transforms
from lttune.torch.layers import replacing

NAME = "lttune"
_READ = "read_by_lttune"


@register_quantization_config(NAME)
class Config(QuantizationConfigMixin):  # type: ignore[misc]
    def __init__(self, stored: Any, key_mapping: Any, quant_method: str = NAME) -> None:
        self.stored, self.key_mapping, self.quant_method = stored, key_mapping, quant_method


class _Hiding(WeightRenaming):  # type: ignore[misc]
    """Keeps transformers from the tensors that are read here, which it may take for weights."""

    def rename_source_key(self, key: str) -> tuple[str, None]:
        return _READ if key in self.keys else key, None


@register_quantizer(NAME)
class Quantizer(HfQuantizer):  # type: ignore[misc]
    is_trainable = False
    offloading: Mapping[str, Any] = {}  # A device map that waits for the int8 layers.

    def is_serializable(self, *_: Any) -> bool:
        return False

    def validate_environment(self, *_: Any, device_map: Any = None, **__: Any) -> None:
        places = set(map(str, device_map.values())) if isinstance(device_map, dict) else set()
        if "disk" in places or {"cpu"} < places:
            self.offloading = dict(device_map)
            device_map.clear()
            device_map[""] = "cpu"

    def _process_model_before_weight_loading(
        self, model: nn.Module, checkpoint_files: list[str], **_: Any
    ) -> None:
        self.pre_quantized = False  # So each tensor gets the dtype of the parameter that waits.
        self._described = described = Description.read(self.quantization_config.stored)
        conversions = get_model_conversion_mapping(model, self.quantization_config.key_mapping)
        lying = layout.Layout(model, conversions if described.is_original else [])
        files = {key: t for file in checkpoint_files for key, t in load_state_dict(file).items()}
        scaled = _scaled(model, files, lying)
        described.check_files(scaled)
        self._hiding = _Hiding(_READ, _READ)
        self._hiding.keys = {key for key in files if described.is_term(key, scaled)}
        ignored = {_READ, *(model._keys_to_ignore_on_load_unexpected or ())}
        model._keys_to_ignore_on_load_unexpected = ignored

        self._named = lying.layers([*files, *(f"{n}.weight" for n in described.names)])
        self._transforms = transforms.by_layer(model, described.transforms, self._named, files)
        scaled = {key for key in scaled if lying.has(key) and files[key].numel()}
        weights = lying.to_model({key: files[key].to("meta") for key in scaled})
        given = {key: (files[key].shape, *map(files.get, term_keys(key, files))) for key in scaled}
        found = lying.to_model({key: layout.terms_of(key, *given[key]) for key in scaled})
        self._layers: dict[str, dict[str, tuple[Tensor, Tensor]]] = defaultdict(dict)
        present = {lying.place(key)[0] for key in files} | weights.keys()
        for key, source in list(model.all_tied_weights_keys.items()):
            if key not in present and source in weights:
                weights[key], found[key] = weights[source], found[source]
            elif key in present and f"{key.rpartition('.')[0]}.weight" in weights:
                del model.all_tied_weights_keys[key]
        for key, weight in weights.items():
            layer, name = key.rsplit(".", 1)
            self._layers[layer][name] = weight, found[key]
        for layer, held in self._layers.items():
            _expect(layer, model.get_submodule(layer), held, described)

    def update_weight_conversions(self, conversions: list[Any], *_: Any, **__: Any) -> list[Any]:
        return [self._hiding, *(conversions if self._described.is_original else [])]

    def _process_model_after_weight_loading(self, model: nn.Module, **_: Any) -> None:
        adopting.replace_layers(model, {name: self._stored(model, name) for name in self._layers})
        for name, uses in self._transforms.items():
            transforms.apply(model.get_submodule(name), uses)
        if not self._described.is_original:
            del model._weight_conversions

    def _stored(self, model: nn.Module, name: str) -> adopting.Stored:
        layer, held = model.get_submodule(name), self._layers[name].items()
        with about(name):
            weights = {k: layout.weight_of(getattr(layer, k).to(w.dtype), t) for k, (w, t) in held}
            return self._described.scheme_for(self._named[name]), weights

    def offload(self, model: nn.Module, folder: Any, with_buffers: bool) -> None:
        if "disk" in self.offloading.values():
            if not folder:
                raise FileError("its device_map puts layers on the disk; give an offload_folder")
            Path(folder, "index.json").unlink(missing_ok=True)  # Else older weights would run.
        if self.offloading:
            accelerate_dispatch(model, None, self.offloading, folder, None, with_buffers)


def _scaled(model: nn.Module, files: dict[str, Tensor], lying: layout.Layout) -> set[str]:
    """The keys of the weights that have scales. Any other must hold floats."""
    scaled = {key for key in files if f"{key}_scale" in files and not lying.has(f"{key}_scale")}
    floats = {key for key, parameter in model.named_parameters() if terms.is_wide(parameter)}
    for key, tensor in files.items():
        if key.endswith("weight_zero_point") and tensor.float().any():
            raise FileError(f"lttune runs symmetric weights, but {key} is not 0")
        is_weight = lying.place(key)[0] in floats or key.endswith(("qweight", "_packed", "_blocks"))
        if is_weight and key not in scaled and not terms.is_wide(tensor):
            raise FileError(f"{key} is {tensor.dtype}, but the files lack {key}_scale")
    return scaled


def _expect(name: str, layer: nn.Module, held: dict[str, Any], described: Description) -> None:
    shapes = {key: weight.shape for key, weight in replacing.weights_of(layer).items()}
    if shapes.keys() != held.keys() or (replacing.is_conv1d(layer) and not described.is_ours):
        raise FileError(
            f"{name} has scales, but lttune cannot run a quantised {type(layer).__name__}"
        )
    expected = {key: (w.shape, w.dtype) for key, (w, _) in held.items()}
    if any(shapes[key] != shape for key, (shape, _) in expected.items()):
        raise FileError(f"{name} has another shape in the files than in the config")
    if getattr(layer, "bias", None) is not None:
        expected["bias"] = layer.bias.shape, torch.float32
    for key, (shape, dtype) in expected.items():
        empty = torch.empty(shape, dtype=dtype, device="meta")
        layer.register_parameter(key, nn.Parameter(empty, requires_grad=False))
