"""The two examples of lttune.Kernel against PyTorch.

python -m benchmarks.kernels.own_kernels
"""

from functools import partial

import cupy
import torch

from benchmarks import harness
from benchmarks.torch_graphs import race_graphs
from examples import encoder, softmax

# Sets of tokens and outputs take turns, so that a call finds neither in L2.
SETS = 12


def print_race(title, times, calls=1):
    ours = times["lttune"]
    figures = (f"{name} {us / calls:.1f} us ({us / ours:.3f}x)" for name, us in times.items())
    print(f"{title}: {', '.join(figures)}", flush=True)


def encode(tokens, wte, wpe):
    return wte[tokens] + wpe


def race_encoder(dtype):
    b, t, c, v = encoder.B, encoder.T, encoder.C, encoder.V
    torch_dtype = getattr(torch, dtype.__name__)
    wte, wpe = (torch.randn(rows, c, dtype=torch_dtype, device="cuda") for rows in (v, t))
    sets = [torch.randint(v, (b, t), dtype=torch.int32, device="cuda") for _ in range(SETS)]

    def ours(kernel, tokens, wte, wpe):
        out = wte.new_empty(b, t, c)
        kernel(out, tokens, wte, wpe, b * t)
        return out

    functions = {
        "lttune": partial(ours, encoder.tuned_encoder(dtype)),
        "without dependent launch": partial(ours, encoder.tuned_encoder(dtype, dependent=False)),
        "eager": encode,
        "eager embedding": lambda tokens, wte, wpe: torch.embedding(wte, tokens) + wpe,
        "compiled": torch.compile(encode, dynamic=False),
    }
    assert all(
        torch.equal(f(sets[0], wte, wpe), encode(sets[0], wte, wpe)) for f in functions.values()
    )
    sides = {name: lambda f=f: [f(s, wte, wpe) for s in sets] for name, f in functions.items()}
    print_race(f"encoder, {dtype.__name__}", race_graphs(sides, rounds=41), SETS)


def race_softmax():
    x = torch.randn(softmax.SHAPE, device="cuda")
    y = torch.empty_like(x)
    softmax.tune(*(cupy.from_dlpack(each.view(-1, softmax.COLUMNS)) for each in (x, y)))
    cupy.get_default_memory_pool().free_all_blocks()
    sides = {"lttune": lambda: softmax.softmax(x, y), "torch": lambda: torch.softmax(x, -1)}
    print_race("softmax", race_graphs(sides))


def main():
    print(harness.machine())
    for dtype in encoder.C_TYPES:
        race_encoder(dtype)
    race_softmax()


if __name__ == "__main__":
    main()
