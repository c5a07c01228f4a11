"""How far an fp8 checkpoint is from its float original: run in fp8, and as vLLM's flag runs it.

python -m benchmarks.runtimes.from_fp8 HuggingFaceTB/SmolLM2-360M-Instruct

It needs no GPU. The measure is that of `lttune check`, the KL divergence from float32.
"""

import sys
from functools import partial

import torch

from lttune.check import accuracy, fp8, stand_ins
from lttune.check.batches import batches_of, tokenized
from lttune.check.loading import open_model
from lttune.check.text import BUILT_IN, read_text
from lttune.torch import convert

SCALES = {"blocks": fp8.BLOCK_SCALES, "rows": fp8.ROW_SCALES}


def by_way_of_fp8(scales, layer):
    layer.weight.data = fp8.rounded(layer.weight.data, scales).contiguous()
    return convert(layer)


def divergences(name, tokens=1536):
    """For each kind of scales: in fp8, and in int8."""
    subject, cpu = open_model(name), torch.device("cpu")
    text, model = tokenized(subject, read_text(BUILT_IN), "the text", tokens), subject.load()
    formats = {
        (kind, run): partial(run, scales)
        for kind, scales in SCALES.items()
        for run in (fp8.simulated, by_way_of_fp8)
    }
    batches = batches_of(subject, text, model, cpu)
    with torch.no_grad():
        found = accuracy.measure(model, stand_ins.install(model, (), cpu), batches, formats)
    return {kind: [found[key].kl for key in formats if key[0] == kind] for kind in SCALES}


if __name__ == "__main__":
    for name in sys.argv[1:]:
        for kind, (in_fp8, in_int8) in divergences(name).items():
            print(f"{name}, scales for {kind}: {in_fp8:.4f} in fp8, {in_int8:.4f} in int8")
