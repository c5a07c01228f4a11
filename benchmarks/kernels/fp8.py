"""fp8 with a scale for each row, against PyTorch, tuned cuBLASLt and vLLM. Needs PyTorch.

python -m benchmarks.kernels.fp8 [MODEL]

All sides run back to back. `lttune` has default arguments, and `constant` constant_weights=True.
"""

import math
import sys
from functools import partial

import torch

import lttune
from benchmarks import harness
from benchmarks.peers import vllm_peers
from lttune.cache.entry import Role
from lttune.cache.lookup import Cache
from lttune.cuda import driver


def normal(*shape):
    return torch.randn(shape, device="cuda").to(torch.float8_e4m3fn)


def race_shape(m, k, n, cache, constant, cublaslt):
    copies = math.ceil(3 * driver.current_gpu().l2_bytes / (n * k))
    x, weights = normal(m, k), [normal(n, k) for _ in range(copies)]
    x_scale, w_scale = torch.rand(m, device="cuda"), torch.rand(n, device="cuda")
    y = x.new_empty((m, n), dtype=torch.bfloat16)
    ours = partial(lttune.gemm, x, w_scale=w_scale, x_scale=x_scale, out=y)
    scales = x_scale[:, None], w_scale[None, :]
    sides = {
        "lttune": partial(ours, cache=cache),
        "constant": partial(ours, cache=constant, constant_weights=True),
        "constant_untuned": partial(ours, constant_weights=True),
        "cublaslt": partial(ours, cache=cublaslt),
        "scaled_mm": lambda w: torch._scaled_mm(x, w.T, *scales, out_dtype=y.dtype, out=y),
    }
    if vllm_peers.IS_INSTALLED:
        sides["vllm"] = lambda w: vllm_peers.scaled_mm(x, w, w_scale, x_scale, y)
    results = {}
    for name, side in sides.items():
        y.fill_(torch.nan)
        side(weights[0])
        results[name] = y.clone()
    harness.check_close(results, 0.01)
    return harness.race(sides, weights)


def main(*model):
    print(harness.machine())
    shapes, results = harness.model_shapes(*model), {}
    tune = partial(lttune.tune, shapes, dtype="fp8", scales="row")
    cache, constant = tune(), tune(constant_weights=True)
    cublaslt = Cache(row for row in cache if row.role is Role.CUBLASLT)
    for shape in shapes:
        results[shape] = race_shape(*shape, cache, constant, cublaslt)
        harness.print_row(shape, results[shape], with_header=len(results) == 1)
    for ours in "lttune", "constant", "constant_untuned":
        for peer in list(results[shapes[0]])[3:]:
            harness.print_speedup(results, ours, peer)


if __name__ == "__main__":
    with harness.torch_on_stream():
        main(*sys.argv[1:])
