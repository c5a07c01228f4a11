"""A grouped int8 GEMM in Triton, as serving engines write theirs, with lttune's rounding."""

from functools import partial

import torch
import triton
import triton.language as tl

# The tile's M, N and K, then warps and stages.
CONFIGS = [
    (16, 32, 256, 4, 4),
    (16, 64, 256, 4, 4),
    (16, 128, 128, 4, 4),
    (32, 128, 128, 4, 4),
    (64, 64, 256, 4, 4),
    (64, 128, 128, 4, 4),
    (64, 256, 128, 8, 4),
    (128, 128, 128, 8, 4),
    (128, 256, 128, 8, 3),
]


@triton.jit(do_not_specialize=["top_k", "tile_count"])
def _grouped(
    x,
    w,
    y,
    w_scale,
    x_scale,
    tile_pairs,
    tile_experts,
    top_k,
    tile_count,
    k,
    n,
    TM: tl.constexpr,
    TN: tl.constexpr,
    TK: tl.constexpr,
):
    block, across = tl.program_id(0), n // TN
    tile_m, tile_n = tl.swizzle2d(block // across, block % across, tile_count, across, 8)
    pairs = tl.load(tile_pairs + tile_m * TM + tl.arange(0, TM))
    is_real, tokens = pairs >= 0, pairs // top_k
    columns = tile_n * TN + tl.arange(0, TN)
    channels = tl.load(tile_experts + tile_m) * n + columns
    x += tokens[:, None] * k + tl.arange(0, TK)[None, :]
    w += channels[None, :] * k + tl.arange(0, TK)[:, None]
    sums = tl.zeros((TM, TN), tl.int32)
    for at in range(0, k, TK):
        x_tile = tl.load(x + at, mask=is_real[:, None], other=0)
        sums = tl.dot(x_tile, tl.load(w + at), sums, out_dtype=tl.int32)
    values = sums.to(tl.float32) * tl.load(w_scale + channels)[None, :]
    values *= tl.load(x_scale + tokens, mask=is_real)[:, None]
    tl.store(y + pairs[:, None] * n + columns[None, :], values, mask=is_real[:, None])


def _tiles(experts, rows):
    """Each tile's pairs of a token and a choice, filled up with -1, and each tile's expert."""
    owners, order = experts.flatten().cpu().sort(stable=True)
    used, counts = owners.unique_consecutive(return_counts=True)
    pad = partial(torch.nn.functional.pad, value=-1)
    pairs = torch.cat([pad(own, (0, -len(own) % rows)) for own in order.split(counts.tolist())])
    owners = used.repeat_interleave(triton.cdiv(counts, rows))
    return pairs.to(experts.device, torch.int32), owners.to(experts.device, torch.int32)


def side(config, x, experts, w_scale, x_scale, y):
    """A function of the weights. The routing is sorted here, outside its time."""
    *tile, warps, stages = config
    (pairs, owners), k, n = _tiles(experts, tile[0]), x.shape[1], y.shape[1]
    launch = partial(_grouped[len(owners) * n // tile[1],], num_warps=warps, num_stages=stages)
    sizes = experts.shape[1], len(owners), k, n
    return lambda w: launch(x, w, y, w_scale, x_scale, pairs, owners, *sizes, *tile)
