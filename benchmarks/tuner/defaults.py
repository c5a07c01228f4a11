"""What tuning adds to the default plans of narrow layers.

python -m benchmarks.tuner.defaults

Each GEMM has constant weights and runs behind its quantising kernel, as in a model.
"""

import lttune
from benchmarks import harness
from benchmarks.tuner.search_quality import shares
from lttune.workloads.models import model_layers

MODELS = {"qwen3-4b": 1, "llama-3.1-70b": 8}  # And their tensor parallelism.


def main():
    print(harness.machine())
    for model, tp in MODELS.items():
        shapes = [(m, k, n) for m in harness.REFERENCE_MS[:-1] for k, n in model_layers(model, tp)]
        tuned = lttune.tune(shapes, op="gemm_dequant", constant_weights=True)
        caches, results = {"tuned": tuned, "default": None}, {}
        for m, k, n in shapes:
            results[m, k, n] = shares(harness.Operands(m, k, n), "gemm_dequant", caches)
            share, row = results[m, k, n]["tuned"], tuned.lookup(m, k, n, op="gemm_dequant")
            print(m, k, n, f"{1 / share:.3f}, stored as {row.speedup:.3f}: {row.plan}", flush=True)
        print(f"{model} at --tp {tp}: ", end="")
        harness.print_speedup(results, "tuned", "default")


if __name__ == "__main__":
    main()
