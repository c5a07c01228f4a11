"""Plot the speed-ups of benchmarks.kernels.fused against M. Needs pandas, and no GPU.

python -m benchmarks.kernels.plot docs/reference/fused.csv docs/reference/fused.png
"""

import statistics
import sys

import pandas as pd
from matplotlib.figure import Figure

# Each panel's title, our side, and the labels of the peers.
PANELS = (
    (
        "Default arguments, a kernel between GEMMs",
        "spaced_lttune",
        {"spaced_cutlass": "CUTLASS", "spaced_cutlass_dependent": "CUTLASS, dependent launch"},
    ),
    (
        "constant_weights=True, back to back",
        "lttune",
        {
            "cutlass": "CUTLASS",
            "cutlass_dependent": "CUTLASS, dependent launch",
            "bare_cublaslt": "tuned cuBLASLt, no dequant",
            "triton": "tuned Triton",
        },
    ),
)


def main(times_path, image_path):
    rows = pd.read_csv(times_path).query("set == 'reference'")
    times = rows.pivot(index=["M", "K", "N"], columns="side", values="us")
    figure = Figure(figsize=(11, 4), layout="constrained")
    for axes, (title, ours, peers) in zip(figure.subplots(1, 2, sharey=True), PANELS, strict=True):
        for peer, label in peers.items():
            speedups = (times[peer] / times[ours]).groupby("M").agg(statistics.geometric_mean)
            axes.plot(speedups, marker="o", label=label)
        axes.axhline(1, color="gray", linewidth=1)
        axes.set(title=title, xlabel="M (tokens)", xscale="log")
        axes.set_xticks(speedups.index, map(str, speedups.index))
        axes.minorticks_off()
        axes.tick_params(labelsize="small")
        axes.legend()
    figure.supylabel("peer's time / lttune's time", fontsize="medium")
    figure.savefig(image_path, dpi=100)


if __name__ == "__main__":
    main(*sys.argv[1:])
