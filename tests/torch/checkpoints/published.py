"""Checkpoints as the compressed-tensors library writes them."""

import json
from contextlib import contextmanager

import pytest
import torch

from lttune.torch.weight import Int8Weight, held
from tests.torch.models import tiny

pytest.importorskip("compressed_tensors")
from compressed_tensors import ModelCompressor, quantization, transform
from safetensors import torch as safetensors

ACTIVATIONS = {
    "dynamic": {"dynamic": True, "strategy": "token"},
    "asymmetric": {"dynamic": True, "strategy": "token", "symmetric": False},
    "per tensor": {"dynamic": True, "strategy": "tensor"},
    "static": {"strategy": "tensor"},
    "static asymmetric": {"strategy": "tensor", "symmetric": False},
}
IGNORE = ["lm_head", r"re:.*\.1\.mlp\.down_proj"]


def publish(
    folder,
    scheme="dynamic",
    weights=None,
    dtype=torch.float32,
    kind="int",
    transforms=None,
    is_compressed=True,
    **saving,
):
    bits = {"num_bits": 8, "type": kind}
    model, weights = tiny("Qwen2ForCausalLM").to(dtype), bits | (weights or {"strategy": "channel"})
    if transforms:
        transform.apply_transform_config(model, transform.TransformConfig(config_groups=transforms))
    group = {"weights": weights, "input_activations": bits | ACTIVATIONS[scheme]}
    config = quantization.QuantizationConfig(
        config_groups={"group_0": {"targets": ["Linear"]} | group}, ignore=IGNORE
    )
    quantization.apply_quantization_config(model, config)
    for name, layer in model.named_modules():
        if hasattr(layer, "weight_scale"):
            largest = layer.weight.abs().amax(1, keepdim=True)
            largest = largest.max() if weights["strategy"] == "tensor" else largest
            layer.weight_scale.copy_(largest / (2 ** (weights["num_bits"] - 1) - 0.5))
        if hasattr(layer, "input_scale"):
            layer.input_scale.fill_(0.005 if name.endswith(("o_proj", "down_proj")) else 0.035)
            layer.input_zero_point.fill_(-9 if "asymmetric" in scheme else 0)
    compressor = ModelCompressor.from_pretrained_model(model)
    if is_compressed:
        compressor.compress_model(model)
    model.save_pretrained(folder, **saving)
    compressor.update_config(folder)
    return folder


def quantize_files(model, folder, is_chosen, dtype=torch.int8, **fields):
    """As exporters do that know only the files' names. `fields` go into config.json."""
    model.save_pretrained(folder)
    with changed_tensors(folder) as tensors:
        for key, w in list(tensors.items()):
            if key.endswith(".weight") and w.dim() == 2 and is_chosen(key):
                scale = w.abs().amax(1, keepdim=True) / (127 if dtype == torch.int8 else 448)
                tensors[key] = ((w / scale).round() if dtype == torch.int8 else w / scale).to(dtype)
                tensors[f"{key}_scale"] = scale
    for name, value in fields.items():
        edit(folder, name, value)
    return folder


def w8a8(ignore):
    both = {"num_bits": 8, "type": "int", "symmetric": True}
    group = {"targets": ["Linear"], "weights": both | {"strategy": "channel", "dynamic": False}}
    groups = {"group_0": group | {"input_activations": both | ACTIVATIONS["dynamic"]}}
    form = {"format": "int-quantized", "quantization_status": "compressed", "ignore": ignore}
    return form | {"quant_method": "compressed-tensors", "config_groups": groups}


@contextmanager
def changed_tensors(folder):
    tensors = safetensors.load((folder / "model.safetensors").read_bytes())
    yield tensors
    (folder / "model.safetensors").unlink()  # A model may still map it.
    safetensors.save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def files_of(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def edit(folder, path, value):
    """Set a field of config.json, given as "quantization_config.ignore"."""
    config = holder = json.loads((folder / "config.json").read_bytes())
    *parents, name = path.split(".")
    for parent in parents:
        holder = holder[parent]
    holder[name] = value
    (folder / "config.json").write_text(json.dumps(config))


def bits(tensor):
    """All that a tensor holds. `save` gives a channel of zeros the scale 1."""
    if not isinstance(tensor, Int8Weight):
        return tensor
    weight = held(tensor)
    weight = weight._replace(w=weight.w.float(), w_scale=weight.w_scale * weight.w.float().any(-1))
    return [-1 if field is None else field for field in weight]


def assert_same_state(found, expected):
    states = ({key: bits(t) for key, t in each.state_dict().items()} for each in (found, expected))
    torch.testing.assert_close(*states, rtol=0, atol=0, equal_nan=True)
