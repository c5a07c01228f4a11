"""A whole transformers Llama of the 8B shape, with random weights, under CUDA graphs.

python -m benchmarks.torch_llama

Decode is one token after a context of 512; prefill is 2048 tokens. The unfused side runs the same
layers on cuBLASLt's tuned algorithms, followed by a dequant kernel.
"""

import copy
import json
import tempfile
from functools import partial

import torch
import transformers

import lttune.torch
from benchmarks import harness
from benchmarks.torch_graphs import race_graphs
from lttune.core.resources import data_folder
from tests.plain_int8 import plain_twin

CONTEXT, PREFILL = 512, 2048


def sharing_tensors(model):
    return copy.deepcopy(model, {id(t): t for t in (*model.parameters(), *model.buffers())})


def build_models(folder):
    sizes = json.loads((data_folder("shapes") / "llama-3.1-8b.json").read_bytes())
    config = transformers.LlamaConfig(**sizes | {"num_hidden_layers": 32})
    with torch.device("cuda"):
        bf16 = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    fused = lttune.torch.convert(sharing_tensors(bf16))
    unfused = sharing_tensors(fused)
    tuned = lttune.torch.tune(fused, f"{folder}/fused.csv", m=(1, PREFILL))
    lttune.tune([(e.m, e.k, e.n) for e in tuned], op="gemm", path=f"{folder}/unfused.csv")
    for layer in unfused.modules():
        if isinstance(layer, lttune.torch.Int8Linear):
            layer.cache = f"{folder}/unfused.csv"
    return {"lttune": fused, "unfused": unfused, "bf16": bf16}


def decode(model, token, context):
    # A step replaces the cache's tensors, so each works on a shallow copy.
    past = copy.copy(context)
    past.layers = [copy.copy(layer) for layer in context.layers]
    return model(token, past_key_values=past)


def main(folder):
    print(harness.machine())
    models = build_models(folder)
    tokens = torch.randint(1000, (1, PREFILL), device="cuda")
    expected = plain_twin(models["lttune"])(tokens[:, :64]).logits
    for name in ("lttune", "unfused"):
        is_equal = torch.equal(models[name](tokens[:, :64]).logits, expected)
        print(f"{name}: logits equal plain PyTorch's with the same quantisation: {is_equal}")

    context = models["bf16"](tokens[:, :CONTEXT], logits_to_keep=1).past_key_values
    steps = {
        "decode": lambda model: decode(model, tokens[:, :1], context),
        "prefill": lambda model: model(tokens, logits_to_keep=1),
    }
    for label, step in steps.items():
        times = race_graphs({name: partial(step, model) for name, model in models.items()}, 7)
        figures = (
            f"{n} {us / 1e3:.2f} ms ({us / times['lttune']:.2f}x)" for n, us in times.items()
        )
        print(f"{label}:", ", ".join(figures), flush=True)


if __name__ == "__main__":
    with torch.no_grad(), tempfile.TemporaryDirectory() as temporary:
        main(temporary)
