"""What tuning adds to the default plans of narrow layers.

python -m benchmarks.tuner.defaults

Each GEMM has constant weights and runs behind its quantising kernel, as in a model. The clock can
drop in the middle of a race, so a share of the default's time is a median of ratios within rounds.
"""

from functools import partial

import lttune
from benchmarks import harness, remote
from lttune.core.scheme import WIDE_ROTATION
from lttune.workloads.models import model_layers

MODELS = {"qwen3-4b": 1, "llama-3.1-70b": 8}  # And their tensor parallelism.
ROUNDS = 41


def layer(x, w_scale, cache, w):
    values, scales = lttune.quantize(x, rotate=WIDE_ROTATION, constant_weights=True)
    lttune.gemm_dequant(values, w, w_scale, x_scale=scales, constant_weights=True, cache=cache)


def main():
    print(harness.machine())
    for model, tp in MODELS.items():
        shapes = [(m, k, n) for m in harness.REFERENCE_MS[:-1] for k, n in model_layers(model, tp)]
        tuned = lttune.tune(shapes, op="gemm_dequant", constant_weights=True)
        results = {}
        for m, k, n in shapes:
            o = harness.Operands(m, k, n)
            run = partial(layer, harness.random_floats(m, k), o.w_scale)
            sides = {"tuned": partial(run, tuned), "default": partial(run, None)}
            share = remote.speedup(harness.race_rounds(sides, o.weights, ROUNDS), *sides)
            results[m, k, n] = {"tuned": share, "default": 1}
            row = tuned.lookup(m, k, n, op="gemm_dequant")
            print(m, k, n, f"{1 / share:.3f}, stored as {row.speedup:.3f}: {row.plan}", flush=True)
        print(f"{model} at --tp {tp}: ", end="")
        harness.print_speedup(results, "tuned", "default")


if __name__ == "__main__":
    main()
