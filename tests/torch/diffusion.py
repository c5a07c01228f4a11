"""Tiny diffusers models with random weights, their inputs, and pipelines around them."""

import pytest
import torch

diffusers = pytest.importorskip("diffusers")

_HEADS = {"num_attention_heads": 2, "attention_head_dim": 32, "num_layers": 2}
_JOINT = _HEADS | {"in_channels": 16, "joint_attention_dim": 48, "axes_dims_rope": (8, 12, 12)}
_WAN = {"in_channels": 4, "out_channels": 4, "text_dim": 48, "freq_dim": 32, "ffn_dim": 96}
_UNET = {
    "block_out_channels": (32, 64),
    "layers_per_block": 1,
    "down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D"),
    "up_block_types": ("CrossAttnUpBlock2D", "UpBlock2D"),
    "cross_attention_dim": 48,
    "use_linear_projection": True,
}
# The class of each model, its sizes, and the class of its pipeline.
FAMILIES = {
    "flux": (
        "FluxTransformer2DModel",
        _JOINT | {"num_single_layers": 2, "pooled_projection_dim": 24},
        "FluxPipeline",
    ),
    "wan": ("WanTransformer3DModel", _HEADS | _WAN | {"rope_max_seq_len": 32}, "WanPipeline"),
    "qwen": ("QwenImageTransformer2DModel", _JOINT | {"out_channels": 4}, "QwenImagePipeline"),
    "unet": ("UNet2DConditionModel", _UNET, "StableDiffusionXLPipeline"),
}


def denoiser(family, **changes):
    """The same weights on each call."""
    torch.manual_seed(0)
    name, sizes, _ = FAMILIES[family]
    return getattr(diffusers, name)(**sizes | changes).eval()


def denoised(model):
    """One step, on 16 tokens of an image and 6 of a text."""
    seeded = torch.Generator().manual_seed(1)

    def noise(*shape):
        return torch.randn(1, *shape, generator=seeded).to(model.dtype)

    given = {"encoder_hidden_states": noise(6, 48), "timestep": torch.tensor([0.5])}
    if isinstance(model, diffusers.FluxTransformer2DModel):
        places = {"img_ids": torch.arange(48.0).view(16, 3), "txt_ids": torch.zeros(6, 3)}
        return model(noise(16, 16), pooled_projections=noise(24), **places, **given).sample
    if isinstance(model, diffusers.QwenImageTransformer2DModel):
        return model(noise(16, 16), img_shapes=[(1, 4, 4)], **given).sample
    is_video = isinstance(model, diffusers.WanTransformer3DModel)
    return model(noise(4, *[1] * is_video, 8, 8), **given).sample


def pipeline_of(family, model):
    """It has no text encoder and no VAE, but loads adapters and offloads as a whole one does."""
    kind = getattr(diffusers, FAMILIES[family][2])
    parts = dict.fromkeys(kind._get_signature_keys(kind)[0])
    parts["unet" if family == "unet" else "transformer"] = model
    return kind(**parts | {"scheduler": diffusers.FlowMatchEulerDiscreteScheduler()})
