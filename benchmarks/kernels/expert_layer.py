"""A whole int8 expert layer, from floats to floats, against vLLM's `fused_experts`. Needs vLLM.

python -m benchmarks.kernels.expert_layer

`vllm` has the configuration that vLLM picks. `vllm_best_of_6` has the fastest of that and up to
five others. vLLM's own tuner tries many more, and may find a faster one.
"""

from functools import partial

import torch

import lttune
from benchmarks import harness
from benchmarks.kernels.experts import TOKENS, race_layers
from benchmarks.peers import vllm_peers
from benchmarks.torch_graphs import race_graphs

# One token reads 38 MB of a copy, so that these add up to three times an H100's L2.
COPIES = 4


def own_layer(cache, x, experts, shares, gate_up, gate_up_scale, down, down_scale):
    project = partial(
        lttune.gather_gemm_scatter, rules=lttune.Routing(experts, len(down)), cache=cache
    )
    values, scales = lttune.quantize(x)
    values, scales = lttune.quantize(
        project(values, gate_up, w_scale=gate_up_scale, x_scale=scales, gate="silu")
    )
    return lttune.sum_choices(project(values, down, w_scale=down_scale, x_scale=scales), shares)


def weights(count, n, k):
    values = torch.randint(-128, 128, (count, n, k), dtype=torch.int8, device="cuda")
    return values, (1 + torch.rand(count, n, device="cuda")) / (110 * k**0.5)


def race(experts, copies, cache):
    (tokens, top_k), (count, _, hidden) = experts.shape, copies[0][0].shape
    x = torch.randn(tokens, hidden, device="cuda", dtype=torch.bfloat16)
    given = x, experts, torch.rand(experts.shape, device="cuda")
    configs = vllm_peers.expert_configs(tokens * top_k / count)
    layers = {"lttune": partial(own_layer, cache), "untuned": partial(own_layer, None)}
    layers |= {i: partial(vllm_peers.fused_experts, config) for i, config in enumerate(configs)}
    harness.check_close({name: layer(*given, *copies[0]) for name, layer in layers.items()}, 0.05)

    def all_copies(layer):
        for copy in copies:
            layer(*given, *copy)

    times = race_graphs({name: partial(all_copies, layer) for name, layer in layers.items()}, 7)
    ours, untuned, *theirs = (us / len(copies) for us in times.values())
    return {"lttune": ours, "untuned": untuned, "vllm": theirs[0], "vllm_best_of_6": min(theirs)}


def racer(count, top_k, k, n):
    shapes = [(tokens * top_k, *sizes) for tokens in TOKENS for sizes in ((k, n), (n // 2, k))]
    cache = lttune.tune(shapes, experts=count)
    copies = [(*weights(count, n, k), *weights(count, k, n // 2)) for _ in range(COPIES)]
    return lambda experts: race(experts.int(), copies, cache)


if __name__ == "__main__":
    race_layers(racer, ("vllm", "vllm_best_of_6", "untuned"))
