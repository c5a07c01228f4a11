"""gather_gemm_scatter on int8 experts, against a Triton grouped GEMM. Needs PyTorch.

python -m benchmarks.kernels.experts

lttune gets the routing on the GPU, and its time includes sorting it. The peer is given the sorted
routing for nothing, and runs the fastest of its nine configurations for each case.
"""

from functools import partial

import torch

import lttune
from benchmarks import harness
from benchmarks.peers import grouped_peer

# Experts, choices a token, K and N.
LAYERS = (128, 8, 2048, 1536), (8, 2, 4096, 7168)
TOKENS = 1, 16, 128, 512, 2048, 8192
# The expert of rank r is favoured by r to the minus this.
SKEWS = {"even": 0, "skewed": 1}
# One token reads 25 MB of a copy, so that these add up to over three times an H100's L2.
COPIES, ROUNDS = 8, 9


def routing(tokens, count, top_k, skew):
    popularity = torch.arange(1.0, count + 1, device="cuda") ** -skew
    return popularity.expand(tokens, count).multinomial(top_k)


def race(experts, weights, w_scale, cache):
    tokens, (_, n, k) = len(experts), weights[0].shape
    x = torch.randint(-128, 128, (tokens, k), dtype=torch.int8, device="cuda")
    x_scale = torch.rand(tokens, device="cuda") / 100
    ours = partial(lttune.gather_gemm_scatter, x, rules=experts, w_scale=w_scale, x_scale=x_scale)
    y = x.new_empty((experts.numel(), n), dtype=torch.bfloat16)
    peers = {c: grouped_peer.side(c, x, experts, w_scale, x_scale, y) for c in grouped_peer.CONFIGS}
    sides = {
        "lttune": partial(ours, out=y, cache=cache),
        "untuned": partial(ours, out=y),
        "triton": harness.fastest(peers, weights),
    }
    expected = ours(weights[0])
    for name, side in sides.items():
        y.fill_(torch.nan)
        side(weights[0])
        if not torch.equal(y, expected):
            raise SystemExit(f"{name} gives another result on {tokens} tokens")
    size_bytes = len(experts.unique()) * n * k + x.numel() + 2 * y.numel()
    return harness.race(sides, weights, ROUNDS) | {
        "floor": harness.floor_us(size_bytes, 2 * y.numel() * k)
    }


def racer(count, top_k, k, n):
    cache = lttune.tune([(tokens * top_k, k, n) for tokens in TOKENS], experts=count)
    weights = torch.randint(-128, 128, (COPIES, count, n, k), dtype=torch.int8, device="cuda")
    w_scale = torch.rand(count, n, device="cuda") / 100
    return partial(race, weights=list(weights), w_scale=w_scale, cache=cache)


def race_layers(racer_of, peers):
    """`racer_of` takes a row of LAYERS, and returns what times the sides on one routing."""
    print(harness.machine())
    torch.manual_seed(0)
    results = {name: {} for name in SKEWS}
    for count, top_k, k, n in LAYERS:
        race_on = racer_of(count, top_k, k, n)
        for name, skew in SKEWS.items():
            print(f"{count} experts, {top_k} a token, {name} routing")
            for tokens in TOKENS:
                shape = tokens * top_k, k, n
                results[name][shape] = race_on(routing(tokens, count, top_k, skew))
                harness.print_row(shape, results[name][shape], with_header=tokens == TOKENS[0])
    for name, times in results.items():
        print(f"{name} routing")
        for peer in peers:
            harness.print_speedup(times, "lttune", peer)


if __name__ == "__main__":
    with harness.torch_on_stream():
        race_layers(racer, ("triton", "untuned", "floor"))
