"""The peers that run on PyTorch tensors: a tuned Triton kernel, torch._int_mm, and vLLM's."""

import itertools
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import cupy
import torch
import triton
import triton.language as tl

from benchmarks import harness
from benchmarks.peers import vllm_peers

# Tile M, N and K, warps and stages.
CONFIGS = (
    *((m, n, 256, 4, 5) for m, n in itertools.product((16, 32, 64), (32, 64))),
    (16, 32, 512, 4, 4), (16, 128, 256, 4, 4), (32, 128, 256, 4, 4), (64, 128, 256, 4, 4),
    (64, 128, 128, 4, 4), (64, 64, 256, 4, 3), (128, 64, 128, 4, 4), (128, 64, 256, 4, 4),
    (128, 128, 128, 4, 3), (128, 128, 128, 8, 5), (128, 256, 128, 8, 4), (256, 128, 128, 8, 4),
)  # fmt: skip
_INT_MM_FEWEST_ROWS = 32  # It refuses 16 rows or fewer, so callers pad.


@triton.jit(do_not_specialize=["m"])
def _gemm_dequant(
    x, w, y, w_scale, x_scale, m, k, n, TM: tl.constexpr, TN: tl.constexpr, TK: tl.constexpr
):
    tile_m, tile_n = tl.swizzle2d(
        tl.program_id(0) // tl.cdiv(n, TN),
        tl.program_id(0) % tl.cdiv(n, TN),
        tl.cdiv(m, TM),
        tl.cdiv(n, TN),
        8,
    )
    rows, columns = tile_m * TM + tl.arange(0, TM), tile_n * TN + tl.arange(0, TN)
    x += rows[:, None] * k + tl.arange(0, TK)[None, :]
    w += columns[None, :] * k + tl.arange(0, TK)[:, None]
    sums = tl.zeros((TM, TN), tl.int32)
    for at in range(0, k, TK):
        x_tile = tl.load(x + at, mask=rows[:, None] < m, other=0)
        sums = tl.dot(x_tile, tl.load(w + at), sums, out_dtype=tl.int32)
    values = sums.to(tl.float32) * tl.load(w_scale + columns)[None, :]
    values *= tl.load(x_scale + rows, mask=rows < m)[:, None]
    tl.store(y + rows[:, None] * n + columns[None, :], values, mask=rows[:, None] < m)


@triton.jit
def _dequant(sums, y, w_scale, x_scale, n, BLOCK: tl.constexpr):
    row, columns = tl.program_id(1), tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < n
    values = tl.load(sums + row * n + columns, mask=inside).to(tl.float32)
    values = values * tl.load(w_scale + columns, mask=inside) * tl.load(x_scale + row)
    tl.store(y + row * n + columns, values, mask=inside)


def compile_configs():
    def build(config):
        *tile, warps, stages = config
        dtypes = torch.int8, torch.int8, torch.bfloat16, torch.float32, torch.float32
        _gemm_dequant.warmup(
            *dtypes, 1, 512, 512, *tile, num_warps=warps, num_stages=stages, grid=(1,)
        )

    with ThreadPoolExecutor() as pool, triton.AsyncCompileMode(pool):
        for config in CONFIGS:
            build(config)


def _tensors(operands):
    """x, its scales and w's, y, and each copy of the weights by its address."""
    x, w_scale, x_scale = map(torch.from_dlpack, (operands.x, operands.w_scale, operands.x_scale))
    y = torch.from_dlpack(operands.y.view(cupy.int16)).view(torch.bfloat16)
    return x, w_scale, x_scale, y, {w.data.ptr: torch.from_dlpack(w) for w in operands.weights}


def vllm_side(operands):
    x, w_scale, x_scale, y, weights = _tensors(operands)

    def side(w):
        with harness.torch_on_stream():
            vllm_peers.scaled_mm(x, weights[w.data.ptr], w_scale, x_scale, y)

    return side


def sides(operands):
    """`triton`, with the fastest of its configurations for this shape, and `int_mm`."""
    m, k, n = operands.m, operands.k, operands.n
    x, w_scale, x_scale, y, weights = _tensors(operands)
    padded_x = torch.nn.functional.pad(x, (0, 0, 0, _INT_MM_FEWEST_ROWS - m)) if m <= 16 else x
    sums = torch.empty((len(padded_x), n), dtype=torch.int32, device=x.device)

    def fused(config, w):
        *tile, warps, stages = config
        grid = (triton.cdiv(m, tile[0]) * n // tile[1],)
        arguments = x, weights[w.data.ptr], y, w_scale, x_scale, m, k, n, *tile
        with harness.torch_on_stream():
            _gemm_dequant[grid](*arguments, num_warps=warps, num_stages=stages)

    def int_mm(w):
        with harness.torch_on_stream():
            torch._int_mm(padded_x, weights[w.data.ptr].T, out=sums)
            _dequant[triton.cdiv(n, 1024), m](sums, y, w_scale, x_scale, n, 1024)

    fitting = {
        c: partial(fused, c)
        for c in CONFIGS
        if not (n % c[1] or k % c[2]) and min(m // 8, 64) <= c[0] <= max(2 * m, 64)
    }
    return {"triton": harness.fastest(fitting, operands.weights), "int_mm": int_mm}
