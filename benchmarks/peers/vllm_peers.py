"""The kernels in vLLM's own wheel, which are what most users have. No engine is started."""

import importlib
import importlib.util
import os

import torch

from benchmarks.runtimes.vllm_settings import LOOPBACK

IS_INSTALLED = importlib.util.find_spec("vllm") is not None
if IS_INSTALLED:
    os.environ |= LOOPBACK
    importlib.import_module("vllm._C_stable_libtorch")

# The tile's M, N and K, the tiles in a band, warps and stages.
_EXPERT_CONFIGS = (
    (16, 64, 256, 1, 4, 4), (32, 128, 128, 1, 4, 4), (64, 128, 128, 1, 4, 4),
    (128, 128, 128, 16, 8, 4), (128, 256, 128, 16, 8, 4),
)  # fmt: skip
_EXPERT_NAMES = ("BLOCK_SIZE_M", "BLOCK_SIZE_N", "BLOCK_SIZE_K", "GROUP_SIZE_M")
_EXPERT_NAMES += ("num_warps", "num_stages")


def scaled_mm(x, w, w_scale, x_scale, out):
    """`cutlass_scaled_mm`, on int8 or fp8."""
    torch.ops._C.cutlass_scaled_mm(out, x, w.T, x_scale[:, None], w_scale[None, :], None)


def expert_configs(rows_per_expert):
    """None is vLLM's own choice. The others are a few of those that its tuner would try."""
    near = (
        c
        for c in _EXPERT_CONFIGS
        if min(rows_per_expert / 2, 128) <= c[0] <= 16 + 8 * rows_per_expert
    )
    return [None, *(dict(zip(_EXPERT_NAMES, config, strict=True), SPLIT_K=1) for config in near)]


def fused_experts(config, x, experts, shares, gate_up, gate_up_scale, down, down_scale):
    from vllm.model_executor.layers.fused_moe import override_config
    from vllm.model_executor.layers.fused_moe.config import int8_w8a8_moe_quant_config
    from vllm.model_executor.layers.fused_moe.fused_moe import fused_experts

    scales = gate_up_scale[..., None], down_scale[..., None], None, None
    scheme = int8_w8a8_moe_quant_config(*scales, per_act_token_quant=True)
    with override_config(config):
        return fused_experts(x, gate_up, down, shares, experts, quant_config=scheme)
