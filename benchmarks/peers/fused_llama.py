"""A bfloat16 Llama with the fusions that `convert(glue=True)` gives ours."""

from functools import partial

import torch
import triton
import triton.language as tl
from torch.nn import functional


@triton.jit
def _swiglu(x, y, N: tl.constexpr, WIDTH: tl.constexpr):
    row, at = tl.program_id(0), tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    gate = tl.load(x + row * 2 * N + at, at < N).to(tl.float32)
    up = tl.load(x + row * 2 * N + N + at, at < N).to(tl.float32)
    tl.store(y + row * N + at, gate * tl.sigmoid(gate) * up, at < N)


def with_fused_norms(model):
    for norm in (module for name, module in model.named_modules() if name.endswith("norm")):
        given = {"weight": norm.weight, "eps": norm.variance_epsilon}
        norm.forward = partial(torch.rms_norm, normalized_shape=norm.weight.shape, **given)
    return model


def _mlp(gate_up, down, x):
    joined, n = functional.linear(x, gate_up), down.shape[1]
    y = joined.new_empty(*x.shape[:-1], n)
    _swiglu[y.numel() // n, triton.cdiv(n, 2048)](joined, y, n, 2048)
    return functional.linear(y, down)


def _join(first, *others):
    """The first layer computes for all."""
    layers, waiting = (first, *others), []
    weight, sizes = torch.cat([each.weight for each in layers]), [len(e.weight) for e in layers]

    def for_all(x):
        waiting[:] = functional.linear(x, weight).split_with_sizes(sizes, -1)
        return waiting.pop(0)

    first.forward = for_all
    for layer in others:
        layer.forward = lambda _: waiting.pop(0)


def with_all_fusions(model):
    for block in model.model.layers:
        attention, mlp = block.self_attn, block.mlp
        _join(attention.q_proj, attention.k_proj, attention.v_proj)
        gate_up = torch.cat((mlp.gate_proj.weight, mlp.up_proj.weight))
        mlp.forward = partial(_mlp, gate_up, mlp.down_proj.weight)
    return with_fused_norms(model)
