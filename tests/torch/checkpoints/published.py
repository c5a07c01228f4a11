"""Checkpoints as the compressed-tensors library writes them."""

import json

import pytest
import torch

from tests.torch.models import tiny

pytest.importorskip("compressed_tensors")
from compressed_tensors import ModelCompressor, quantization

ACTIVATIONS = {
    "dynamic": {"dynamic": True, "strategy": "token"},
    "asymmetric": {"dynamic": True, "strategy": "token", "symmetric": False},
    "per tensor": {"dynamic": True, "strategy": "tensor"},
    "static": {"strategy": "tensor"},
    "static asymmetric": {"strategy": "tensor", "symmetric": False},
}
IGNORE = ["lm_head", r"re:.*\.1\.mlp\.down_proj"]


def publish(folder, scheme="dynamic", weights=None, dtype=torch.float32, kind="int", **saving):
    bits = {"num_bits": 8, "type": kind}
    model, weights = tiny("Qwen2ForCausalLM").to(dtype), bits | (weights or {"strategy": "channel"})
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
    compressor.compress_model(model)
    model.save_pretrained(folder, **saving)
    compressor.update_config(folder)
    return folder


def edit(folder, path, value):
    """Set a field of config.json, given as "quantization_config.ignore"."""
    config = holder = json.loads((folder / "config.json").read_bytes())
    *parents, name = path.split(".")
    for parent in parents:
        holder = holder[parent]
    holder[name] = value
    (folder / "config.json").write_text(json.dumps(config))
