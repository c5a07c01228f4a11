"""Converted models against bf16, in transformers' `generate`, on Llamas with random weights.

python -m benchmarks.runtimes.torch_llama [eager] [compiled]

`compiled` is a static cache, with which `generate` uses torch.compile and CUDA graphs. Times are
of whole calls, with the prompt. A prefill generates one token. Eager, the bf16 model also gets the
fusions that ours has, and the peer of each case is the fastest bf16 model.
"""

import argparse
import copy
import json
import os
import tempfile
import time
from functools import partial

import torch
import transformers

import lttune.torch
from benchmarks import harness, remote
from benchmarks.peers import fused_llama
from lttune.core.resources import data_folder
from tests.plain_int8 import plain_twin

PROMPT, NEW_TOKENS, PREFILL, BATCHES, ROUNDS = 32, 64, 2048, (1, 16), 11
EIGHT_B = json.loads((data_folder("shapes") / "llama-3.1-8b.json").read_bytes())
SIZES = {
    "1B": EIGHT_B | {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16},
    "8B": EIGHT_B | {"num_hidden_layers": 32},
}
RECIPES = {
    "glue": partial(lttune.torch.convert, glue=True),  # The README's.
    "unrotated": partial(lttune.torch.convert, glue=True, rotate=False),
}
EAGER_RECIPES = {"fuse": partial(lttune.torch.convert, fuse=True)}
PEERS = {"bf16 norm": fused_llama.with_fused_norms, "bf16 fused": fused_llama.with_all_fusions}


def llama(size):
    config = transformers.LlamaConfig(**SIZES[size], max_position_embeddings=2 * PREFILL)
    with torch.device("cuda"):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def generate(model, batch, length, tokens, **options):
    prompts = torch.arange(1000, 1000 + batch * length, device="cuda").view(batch, length)
    lengths = {"min_new_tokens": tokens, "max_new_tokens": tokens, "pad_token_id": 0}
    return model.generate(prompts, attention_mask=torch.ones_like(prompts), **lengths, **options)


def generate_ms(*arguments, **options):
    torch.cuda.synchronize()
    started = time.perf_counter()
    generate(*arguments, **options)
    torch.cuda.synchronize()
    return 1e3 * (time.perf_counter() - started)


@torch.no_grad()
def eager(size, cache):
    bf16 = llama(size)

    def changed(change):
        """Each has parameters of its own, on the same memory."""
        aliases = {id(p): torch.nn.Parameter(p.data) for p in bf16.parameters()}
        return change(copy.deepcopy(bf16, aliases))

    models = {"bf16": bf16}
    models |= {name: changed(change) for name, change in (RECIPES | EAGER_RECIPES | PEERS).items()}
    lttune.torch.tune(models["glue"], cache, m=(*BATCHES, PREFILL))
    tokens = torch.randint(1000, (1, 64), device="cuda")
    logits = {name: model(tokens).logits for name, model in models.items()}
    if not torch.equal(logits["fuse"], plain_twin(models["fuse"])(tokens).logits):
        raise SystemExit("the logits differ from plain PyTorch's with the same quantisation")
    # Random weights magnify what rounds differently. Unrelated logits would give 1.4.
    harness.check_close(logits, 0.5)
    cases = {f"batch {batch}": (batch, PROMPT, NEW_TOKENS // 4) for batch in BATCHES}
    for label, sizes in (cases | {"prefill": (1, PREFILL, 1)}).items():
        sides = {name: partial(generate_ms, model, *sizes) for name, model in models.items()}
        remote.show(f"{size}, eager, {label}", remote.race(sides, ROUNDS), ["bf16", *PEERS])


class Compiled:
    def __init__(self, recipe, batch):
        self._model = recipe(llama("8B")) if recipe else llama("8B")
        torch.cuda.empty_cache()
        self._sizes = batch, PROMPT, NEW_TOKENS
        self.ms()

    def ms(self):
        return generate_ms(self._model, *self._sizes, cache_implementation="static")

    def error(self):
        """Of the last step's logits against eager's. Both are made to choose the same tokens."""
        options = {"output_logits": True, "return_dict_in_generate": True}
        run = partial(generate, self._model, *self._sizes, sequence_bias=[[[7], 1e4]], **options)
        expected, found = run().logits[-1], run(cache_implementation="static").logits[-1]
        return float((found - expected).norm() / expected.norm())


def compiled(batch):
    started = {n: remote.start(Compiled, RECIPES.get(n), batch) for n in (*RECIPES, "bf16")}
    with remote.ending(started):
        errors = {name: ask("error") for name, ask in started.items()}
        print("compiled against eager logits:", {name: round(e, 3) for name, e in errors.items()})
        sides = {name: partial(ask, "ms") for name, ask in started.items()}
        remote.show(f"8B, compiled, batch {batch}", remote.race(sides, ROUNDS))
    # Compiling changes how the steps between the layers round. Unrelated logits would give 1.4.
    if not max(errors.values()) < 0.3:
        raise SystemExit("a compiled model disagrees with its eager self")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", help="eager or compiled; default: both")
    parts = parser.parse_args().parts or ("eager", "compiled")
    print(harness.machine(), "with transformers", transformers.__version__)
    with tempfile.TemporaryDirectory() as folder:
        os.environ["LTTUNE_CACHE"] = path = f"{folder}/cache.csv"
        for size in SIZES if "eager" in parts else ():
            eager(size, path)
            torch.cuda.empty_cache()
        if "compiled" in parts:
            shapes = harness.model_shapes(ms=BATCHES)
            lttune.tune(shapes, op="gemm_dequant", constant_weights=True, path=path)
            for batch in BATCHES:
                compiled(batch)
