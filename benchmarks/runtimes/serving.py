"""What a server meets: new token counts, eager calls, odd sizes and caches that fit badly.

python -m benchmarks.runtimes.serving [stalls|host|odd|caches]...
"""

import argparse
import gc
import math
import os
import random
import statistics
import tempfile
import threading
import time
from functools import partial

import torch
from torch import nn

import lttune.torch
from benchmarks import harness
from benchmarks.torch_graphs import race_graphs
from lttune.cache.entry import Origin, Role
from lttune.cache.lookup import Cache
from lttune.core.scheme import padded_length
from lttune.cuda import driver
from lttune.runtime.ready import waiting

NEW_MS, ODD_MS = 700, (1, 16, 256, 4096)
ODD_LAYERS = (3420, 1280), (1280, 3420), (13653, 5120), (5120, 13653), (768, 50257)
_HOST_CALLS, _HOST_ROUNDS, _CHAIN = 200, 25, 40


def floats(*shape):
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def int8(*shape):
    return torch.randint(-128, 128, shape, device="cuda", dtype=torch.int8)


def layer_of(k, n, **options):
    return lttune.torch.Int8Linear(int8(n, k), torch.rand(n, device="cuda"), **options)


def stalls():
    """This must come first, while the process holds no kernel."""
    layers = [layer_of(k, n) for k, n in ((4096, 6144), (4096, 4096), (14336, 4096))]
    ms, x = random.Random(0).sample(range(2, 4097), NEW_MS), floats(4096 * 14336)
    floats(2**29)  # Fills PyTorch's pool, as a server's first and largest batch does.

    def run(m):
        """A forward pass: each layer's microseconds, and the sums of their outputs."""
        times, outputs = [], []
        for layer in layers:
            rows = x[: m * layer.in_features].view(m, -1)
            started = time.perf_counter()
            outputs.append(layer(rows))
            times.append(1e6 * (time.perf_counter() - started))
        return times, [y.view(torch.int16).sum().item() for y in outputs]

    def run_all():
        times, sums = zip(*map(run, ms), strict=True)
        return [us for each in times for us in each], sums

    first = [us / 1e6 for us in run(1)[0]]
    gc.collect()  # As a server does once it has started. One may be due from the imports.
    times, sums = run_all()
    print(
        f"first calls {', '.join(f'{s:.2f}' for s in first)} s. {len(times)} new calls: median "
        f"{statistics.median(times):.0f} us, longest {max(times) / 1e3:.1f} ms, "
        f"{sum(us > 20e3 for us in times)} over 20 ms"
    )
    started = time.perf_counter()
    for thread in threading.enumerate():
        if thread.name == "lttune-compile":
            thread.join()
    print(f"the compiler went on for {time.perf_counter() - started:.1f} s")
    again, later_sums = run_all()
    if later_sums != sums:
        raise SystemExit("a stand-in gave other bits than the chosen plan")
    print(f"as the chosen plans take over: longest {max(again) / 1e3:.1f} ms")


def host_times(sides, layers=1):
    """Microseconds a layer. Its kernels must be shorter than their launches, or they decide."""
    times = {name: [] for name in sides}
    for _ in range(_HOST_ROUNDS):
        for name, side in sides.items():
            with waiting():
                side()
            torch.cuda.synchronize()
            started = time.perf_counter()
            for _ in range(_HOST_CALLS // layers):
                side()
            times[name].append(1e6 * (time.perf_counter() - started) / _HOST_CALLS)
    return {name: statistics.median(us) for name, us in times.items()}


def show(label, times):
    print(f"{label}:", ", ".join(f"{name} {us:.1f}" for name, us in times.items()), flush=True)


def host():
    for bias in False, True:
        linear = nn.Linear(512, 512, bias, "cuda", torch.bfloat16)
        layers = {"Int8Linear": lttune.torch.convert(linear), "nn.Linear": linear}
        for shape in (1, 1, 512), (16, 1, 512), (64, 512):
            sides = {name: partial(layer, floats(*shape)) for name, layer in layers.items()}
            show(f"host us, x {list(shape)}, bias {bias}", host_times(sides))
        chain = [nn.Linear(512, 512, bias, "cuda", torch.bfloat16) for _ in range(_CHAIN)]
        chains = {"Int8Linear": map(lttune.torch.convert, chain), "nn.Linear": chain}
        runs = {name: torch.compile(nn.Sequential(*each)) for name, each in chains.items()}
        sides = {name: partial(run, floats(1, 64, 512)) for name, run in runs.items()}
        show(f"host us, compiled, bias {bias}", host_times(sides, _CHAIN))
    x, (w, w_scale) = floats(64, 512), lttune.quantize(floats(512, 512))
    values, x_scale = lttune.quantize(x)
    gemm = partial(lttune.gemm_dequant, values, w, w_scale)
    sides = {
        "gemm_dequant": partial(gemm, x_scale=x_scale),
        "with a changing number": lambda: gemm(x_scale=random.random()),
        "quantize": partial(lttune.quantize, x),
    }
    show("host us", host_times(sides))


def race_cold(sides, k, n):
    """Microseconds a call. A side makes a call with weights of its own, and they pass the L2."""
    copies = math.ceil(3 * driver.current_gpu().l2_bytes / (k * n))
    calls = {name: [make() for _ in range(copies)] for name, make in sides.items()}
    graphs = {name: lambda each=each: [call() for call in each][-1] for name, each in calls.items()}
    return {name: us / copies for name, us in race_graphs(graphs, 9).items()}


def layer_call(x, n, **options):
    return partial(layer_of(x.shape[1], n, **options), x)


def raw_call(x, n):
    return partial(lttune.gemm_dequant, x, int8(n, x.shape[1]), 1.0)


def odd():
    ratios = {"layer": {}, "raw": {}}
    for m, (k, n) in ((m, sizes) for m in ODD_MS for sizes in ODD_LAYERS):
        whole_k, whole_n = padded_length(k), padded_length(n)
        sides = {
            "layer": partial(layer_call, floats(m, k), n),
            "aligned layer": partial(layer_call, floats(m, whole_k), whole_n),
            "raw": partial(raw_call, int8(m, k), n),
            "aligned raw": partial(raw_call, int8(m, whole_k), whole_n),
        }
        show(f"{m} x {k} x {n}, us", times := race_cold(sides, k, n))
        for name, found in ratios.items():
            found[m, k, n] = times[name] / times[f"aligned {name}"]
    for name, found in ratios.items():
        show_ratios(f"odd {name} over aligned", found)


def show_ratios(label, ratios):
    worst, mean = max(ratios, key=ratios.get), statistics.geometric_mean(ratios.values())
    print(f"{label}: geomean {mean:.3f}, worst {ratios[worst]:.3f} at {worst}", flush=True)


def caches():
    """Only differing plans are raced: the same plan takes the same time."""
    rows = list(lttune.load(harness.shipped_cache()))
    fused = [row for row in rows if row.problem.op == "gemm_dequant"]
    strays = [
        row._replace(problem=row.problem._replace(variant="")) for row in fused if row.m == 4096
    ]
    kinds = {
        "gemm rows": Cache(row for row in rows if row.problem.op == "gemm"),
        "Paddle's": Cache(row._replace(origin=Origin()) for row in rows if row.role is Role.PADDLE),
        "mixed": Cache([*rows, *strays]),
    }
    ratios = {(name, op): {} for op in ("gemm_dequant", "gemm") for name in kinds}
    for shape in harness.model_shapes():
        o = harness.Operands(*shape)
        terms = {"w_scale": o.w_scale, "x_scale": o.x_scale, "constant_weights": True}
        calls = {
            "gemm": partial(lttune.gemm, o.x, out=o.sums),
            "gemm_dequant": partial(lttune.gemm_dequant, o.x, out=o.y, **terms),
        }
        for op, call in calls.items():
            explain = partial(lttune.explain, *shape, op=op, constant_weights=True)
            differing = {n: c for n, c in kinds.items() if explain(cache=c).plan != explain().plan}
            sides = {name: partial(call, cache=cache) for name, cache in differing.items()}
            times = harness.race({"none": call, **sides}, o.weights) if sides else {"none": 1}
            for name in kinds:
                ratios[name, op][shape] = times.get(name, times["none"]) / times["none"]
    for (name, op), found in ratios.items():
        show_ratios(f"{op} with {name} over no cache", found)


PARTS = {part.__name__: part for part in (stalls, host, odd, caches)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(PARTS)}; default: all")
    asked = parser.parse_args().parts or PARTS
    with torch.no_grad(), tempfile.TemporaryDirectory() as folder:
        if "stalls" in asked:  # NVRTC keeps what it compiled too.
            os.environ |= {"LTTUNE_KERNEL_DIR": folder, "CUDA_CACHE_DISABLE": "1"}
        print(harness.machine())
        for name in sorted(asked, key=list(PARTS).index):
            PARTS[name]()
