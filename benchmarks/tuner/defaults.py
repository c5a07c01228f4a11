"""What tuning adds to the default plans of narrow layers.

python -m benchmarks.tuner.defaults

Each GEMM has constant weights and runs behind its quantising kernel, as in a model.
"""

from functools import partial

import lttune
from benchmarks import harness
from lttune.core.scheme import WIDE_ROTATION
from lttune.workloads.models import model_layers

MODELS = {"qwen3-4b": 1, "llama-3.1-70b": 8}  # And their tensor parallelism.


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
            results[m, k, n] = harness.race(sides, o.weights)
            harness.print_row((m, k, n), results[m, k, n], with_header=len(results) == 1)
        print(f"{model} at --tp {tp}: ", end="")
        harness.print_speedup(results, "tuned", "default")


if __name__ == "__main__":
    main()
