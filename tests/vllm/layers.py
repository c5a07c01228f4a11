"""Running the layers of vLLM's model beside those of transformers'."""

import torch


def error(found, expected):
    return float((found.float() - expected.float()).norm() / expected.float().norm())


def product(layer, x):
    return layer(x)[0] if layer.return_bias else layer(x)


def tokens(block, count=16):
    """What a block's layers get from its norm."""
    torch.manual_seed(1)
    return torch.randn(count, len(gains := block.input_layernorm.weight)).bfloat16() * gains


def experts_of(block):
    mixture = getattr(block, "mlp", None) or block.block_sparse_moe
    return mixture.experts.routed_experts if hasattr(mixture, "experts") else None


def results(ours, theirs):
    """For each kind of layer in a block, what vLLM's and transformers' give."""
    x, attention = tokens(theirs), theirs.self_attn
    joined = torch.cat([getattr(attention, f"{part}_proj")(x) for part in "qkv"], 1)
    yield "qkv", product(ours.self_attn.qkv_proj, x), joined
    yield "out", product(ours.self_attn.o_proj, x), attention.o_proj(x)
    if (experts := experts_of(ours)) is None:
        yield "mlp", ours.mlp(x), theirs.mlp(x)
        return
    weights, chosen = torch.rand(len(x), 4).topk(2)
    found = experts.forward_modular(x, weights, chosen.int())
    yield "experts", found, theirs.mlp.experts(x, chosen, weights.bfloat16())


def errors(model, floats, block=1):
    with torch.inference_mode():
        pairs = results(model.model.layers[block], floats.model.layers[block])
        return {name: error(found, expected) for name, found, expected in pairs}
