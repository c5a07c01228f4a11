"""gather_gemm_scatter on Qwen3-30B-A3B's int8 experts, against a loop over them. Needs PyTorch.

python -m benchmarks.experts

lttune gets the routing on the GPU, and its time includes sorting it. The loop is given the sorted
routing for nothing. It gathers once, runs lttune's own gemm_dequant with constant weights on each
expert that has tokens, and scatters once.
"""

import itertools
from functools import partial

import torch

import lttune
from benchmarks import harness

EXPERTS, TOP_K, K, N = 128, 8, 2048, 1536
TOKENS = (16, 32, 64, 128, 256, 512, 1024, 2048)


def race_tokens(tokens, w, w_scale, cache):
    x = torch.randint(-128, 128, (tokens, K), dtype=torch.int8, device="cuda")
    x_scale = torch.rand(tokens, device="cuda") / 100
    experts = torch.rand(tokens, EXPERTS, device="cuda").topk(TOP_K).indices
    order = experts.flatten().argsort()
    rows, back = order // TOP_K, order.argsort()
    ends = experts.flatten().bincount(minlength=EXPERTS).cumsum(0).tolist()
    gathered, scales = x[rows], x_scale[rows]
    products, y = (x.new_empty((len(rows), N), dtype=torch.bfloat16) for _ in range(2))

    def loop(w):
        torch.index_select(x, 0, rows, out=gathered)
        torch.index_select(x_scale, 0, rows, out=scales)
        for expert, (start, end) in enumerate(itertools.pairwise([0, *ends])):
            own = slice(start, end)
            lttune.gemm_dequant(
                *(gathered[own], w[expert], w_scale[expert]),
                x_scale=scales[own],
                out=products[own],
                constant_weights=True,
            )
        return torch.index_select(products, 0, back, out=y)

    ours = partial(lttune.gather_gemm_scatter, x, rules=experts, w_scale=w_scale, x_scale=x_scale)
    if not torch.equal(loop(w), ours(w, cache=cache)):
        raise SystemExit(f"the loop disagrees with lttune on {tokens} tokens")
    sides = {"lttune": partial(ours, out=y, cache=cache), "untuned": partial(ours, out=y)}
    return harness.race({**sides, "loop": loop}, [w])


def main():
    print(harness.machine())
    cache = lttune.tune([(tokens * TOP_K, K, N) for tokens in TOKENS], experts=EXPERTS)
    w = torch.randint(-128, 128, (EXPERTS, N, K), dtype=torch.int8, device="cuda")
    w_scale, results = torch.rand(EXPERTS, N, device="cuda") / 100, {}
    for tokens in TOKENS:
        results[tokens] = race_tokens(tokens, w, w_scale, cache)
        harness.print_row((tokens * TOP_K, K, N), results[tokens], with_header=len(results) == 1)
    for peer in ("loop", "untuned"):
        harness.print_speedup(results, "lttune", peer)


if __name__ == "__main__":
    with torch.cuda.stream(torch.cuda.ExternalStream(harness.stream().ptr)):
        main()
