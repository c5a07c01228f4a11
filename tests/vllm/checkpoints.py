"""Small random models, and their files in each format. Some channels of the norms are outliers."""

import json
import re

import torch
import transformers
from safetensors.torch import load_file, save_file
from torch.nn import functional

import lttune.torch

SIZES = {"hidden_size": 256, "intermediate_size": 384, "num_hidden_layers": 2, "vocab_size": 128}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 128}
FAMILIES = {
    "llama": {},
    "qwen2": {},  # Its q, k and v have a bias.
    "gemma2": {},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 256},
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2},
}
_QUANTIZED = re.compile(r"(_proj|\.w\d)\.weight$")


def float_model(family="llama", **sizes):
    torch.manual_seed(0)
    fields = SIZES | FAMILIES.get(family, {}) | {"initializer_range": 0.05} | sizes
    config = transformers.AutoConfig.for_model(family, **fields, pad_token_id=0, eos_token_id=1)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype="bfloat16").eval()
    for name, parameter in model.named_parameters():
        if "layernorm" in name:
            parameter.data.uniform_(0.5, 1)[7::100] *= 12
        elif name.endswith("bias"):
            parameter.data.normal_()
    return model.requires_grad_(False)


def w8a8(weights, inputs, kind="float", **more):
    bits = {"num_bits": 8, "type": kind, "symmetric": True}
    group = {"targets": ["Linear"], "weights": bits | {"dynamic": False} | weights}
    group["input_activations"] = inputs and bits | inputs
    described = {"quant_method": "compressed-tensors", "format": f"{kind}-quantized"}
    return described | {"ignore": _FLOATS, "config_groups": {"group_0": group}} | more


def _quark(weights, inputs):
    tensors = {"weight": weights, "input_tensors": inputs}
    return {
        "quant_method": "quark",
        "export": {"kv_cache_group": [], "pack_method": "reorder"},
        "exclude": _ROUTERS,
        "layer_quant_config": {},
        "layer_type_quant_config": {},
        "global_quant_config": {name: {"dtype": "fp8_e4m3"} | t for name, t in tensors.items()},
    }


_ROUTERS = ["lm_head", *(f"model.layers.{block}.mlp.gate" for block in range(2))]
_FLOATS = ["lm_head", r"re:.*\.gate$"]
_FP8 = {"quant_method": "fp8", "ignored_layers": _ROUTERS}
_ROWS, _TOKENS = {"strategy": "channel"}, {"strategy": "token", "dynamic": True}
_BLOCKS = {"strategy": "block", "block_structure": [128, 128]}
_GROUPS = {"strategy": "group", "group_size": 128, "dynamic": True}
_TENSOR = {"strategy": "tensor", "dynamic": False}
# By name: the config, what shares a scale, the scale's name, and whether inputs are static.
FP8_FORMATS = {
    "fp8 tensor": (_FP8 | {"activation_scheme": "static"}, "tensor", "weight_scale", True),
    "fp8 block": (
        _FP8 | {"activation_scheme": "dynamic", "weight_block_size": [128, 128]},
        *("block", "weight_scale_inv", False),
    ),
    "compressed tensor": (w8a8(_TENSOR, _TENSOR), "tensor", "weight_scale", True),
    "compressed row": (w8a8(_ROWS, _TOKENS), "row", "weight_scale", False),
    "compressed block": (w8a8(_BLOCKS, _GROUPS), "block", "weight_scale", False),
    "compressed weights alone": (w8a8(_ROWS, None), "row", "weight_scale", False),
    "fbgemm": (
        {"quant_method": "fbgemm_fp8", "modules_to_not_convert": [], "activation_scale_ub": 1200.0},
        *("row", "weight_scale", False),
    ),
    "modelopt": (
        {"quant_method": "modelopt", "quant_algo": "FP8", "ignore": ["lm_head", "*.gate"]},
        *("tensor", "weight_scale", True),
    ),
    "quark": (
        _quark(*[{"qscheme": "per_tensor", "is_dynamic": False}] * 2),
        *("tensor", "weight_scale", True),
    ),
}
INT4 = w8a8({"strategy": "group", "group_size": 128, "num_bits": 4}, None, "int")


def fp8_parts(w, sharing):
    """The values, and the scales as files hold them."""
    rows, columns = {"tensor": w.shape, "row": (1, w.shape[1]), "block": (128, 128)}[sharing]
    scales = functional.max_pool2d(w[None].float().abs(), (rows, columns), ceil_mode=True)[0] / 448
    each = scales.repeat_interleave(rows, 0).repeat_interleave(columns, 1)
    values = (w / each[: len(w), : w.shape[1]]).clamp(-448, 448).to(torch.float8_e4m3fn)
    return values, scales.reshape(()) if sharing == "tensor" else scales


def describe(folder, section):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": section}))
    return folder


def save(model, folder, form="float", **options):
    """`options` are those of `convert`, for the form "int8", which changes the model."""
    if form == "int8":
        lttune.torch.save(lttune.torch.convert(model, **options), folder)
        return folder
    model.save_pretrained(folder)
    if form == "float":
        return folder
    section, sharing, scale_name, is_static = FP8_FORMATS[form]
    tensors = load_file(folder / "model.safetensors")
    for key in list(filter(_QUANTIZED.search, tensors)):
        layer = key.removesuffix("weight")
        tensors[key], tensors[layer + scale_name] = fp8_parts(tensors[key], sharing)
        tensors |= {f"{layer}input_scale": torch.tensor(0.1)} if is_static else {}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return describe(folder, section)
