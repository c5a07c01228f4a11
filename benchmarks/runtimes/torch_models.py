"""Converted diffusion models and encoders against bfloat16, with random weights.

python -m benchmarks.runtimes.torch_models [compiled] [torchao] [eager] [sentences]

It needs diffusers, sentence-transformers and torchao. Times are by the wall clock, and ours are
with the default plans. torchao turns on a search of Inductor's, which takes over ten minutes.
Each model is compiled whole: block by block, torchao waits for the host.
"""

import argparse
import random
import tempfile
import time
from functools import partial

import torch
import transformers

import lttune.torch
from benchmarks import harness, remote
from lttune.runtime.ready import waiting

DEVICE, ROUNDS, TURN_S = "cuda", 9, 0.1
LARGE = {"hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 16}
LARGE |= {"num_hidden_layers": 24, "attn_implementation": "unmasked"}
# No input is padded. Compiled, transformers would still make a mask, with which attention can fall
# back to float32 and take half of every side's time.
transformers.AttentionInterface.register("unmasked", transformers.AttentionInterface()["sdpa"])


def flux():
    """2 double and 4 single blocks, on an image of 1024 x 1024 and a text of 512 tokens."""
    from diffusers import FluxTransformer2DModel

    model = FluxTransformer2DModel(num_layers=2, num_single_layers=4)
    places = torch.cartesian_prod(torch.zeros(1), torch.arange(64.0), torch.arange(64.0))
    given = (
        torch.randn(1, 4096, 64),
        torch.randn(1, 512, 4096),
        torch.randn(1, 768),
        torch.randn(1).abs(),
    )
    inputs = *given, places, torch.zeros(512, 3)
    return model, lambda: model(*inputs)[0]


def bert(batch, length):
    model = transformers.BertModel(transformers.BertConfig(**LARGE))
    tokens = torch.randint(30000, (batch, length))
    return model, lambda: model(tokens)[0]


def vit(batch):
    model, images = (
        transformers.ViTModel(transformers.ViTConfig(**LARGE)),
        torch.randn(batch, 3, 224, 224),
    )
    return model, lambda: model(images)[0]


def whisper(batch):
    """The encoder of large-v3."""
    sizes = {"encoder_layers": 32, "encoder_attention_heads": 20, "encoder_ffn_dim": 5120}
    config = transformers.WhisperConfig(**sizes, d_model=1280, num_mel_bins=128)
    model = transformers.models.whisper.modeling_whisper.WhisperEncoder(config)
    sounds = torch.randn(batch, 128, 3000)
    return model, lambda: model(sounds)[0]


def minilm(count):
    """`encode` of all-MiniLM-L6-v2's shape, on sentences of 8 to 40 words."""
    from sentence_transformers import SentenceTransformer

    sizes = {"hidden_size": 384, "intermediate_size": 1536, "num_hidden_layers": 6}
    words, rng = [f"w{number}" for number in range(999)], random.Random(0)
    with tempfile.TemporaryDirectory() as folder:
        vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words]
        tokenizer = transformers.BertTokenizer({word: at for at, word in enumerate(vocabulary)})
        tokenizer.save_pretrained(folder)
        transformers.BertModel(transformers.BertConfig(**sizes)).save_pretrained(folder)
        model = SentenceTransformer(folder, device=DEVICE)
    sentences = [" ".join(rng.choices(words, k=rng.randint(8, 40))) for _ in range(count)]
    return model, lambda: torch.from_numpy(model.encode(sentences))


def with_torchao(recipe, model):
    """On the layers that `convert` swaps. Its int8 refuses the modulation's single row."""
    from torchao import quantization as ao

    fp8 = ao.Float8DynamicActivationFloat8WeightConfig
    config = {
        "fp8 by row": lambda: fp8(granularity=ao.PerRow()),
        "fp8 by tensor": lambda: fp8(granularity=ao.PerTensor()),
        "int8": ao.Int8DynamicActivationInt8WeightConfig,
    }[recipe]()

    def is_swapped(module, name):
        is_refused = recipe == "int8" and ".norm" in name
        return type(module) is torch.nn.Linear and "blocks." in name and not is_refused

    ao.quantize_(model, config, is_swapped)


TORCHAO = {
    f"torchao {r}": partial(with_torchao, r) for r in ("fp8 by row", "fp8 by tensor", "int8")
}
OURS = {"lttune": lttune.torch.convert, "lttune glue": partial(lttune.torch.convert, glue=True)}
RECIPES = {"bf16": lambda _: None} | OURS | TORCHAO
PLAIN, JOINED = ("bf16", "lttune"), ("bf16", *OURS)
# Each case's model and its sides.
COMPILED = {
    "Flux": (flux, PLAIN),
    "BERT-large, 64 x 256": (partial(bert, 64, 256), PLAIN),
    "ViT-L, batch 64": (partial(vit, 64), PLAIN),
}
AGAINST_TORCHAO = {"Flux": (flux, (*PLAIN, *TORCHAO))}
EAGER = {
    "Flux": (flux, PLAIN),
    "BERT-large, 64 x 256": (partial(bert, 64, 256), JOINED),
    "ViT-L, batch 64": (partial(vit, 64), JOINED),
    "BERT-large, 1 x 32": (partial(bert, 1, 32), JOINED),
    "ViT-L, batch 1": (partial(vit, 1), JOINED),
    "Whisper's encoder, batch 1": (partial(whisper, 1), PLAIN),
    "Whisper's encoder, batch 8": (partial(whisper, 8), PLAIN),
}
SENTENCES = {
    "MiniLM, 1 sentence": (partial(minilm, 1), JOINED),
    "MiniLM, 256 sentences": (partial(minilm, 256), JOINED),
}


class Side:
    def __init__(self, make, recipe, is_compiled=False):
        torch.manual_seed(0)
        torch.set_grad_enabled(False)
        torch.set_default_dtype(torch.bfloat16)
        with torch.device(DEVICE):
            model, self._run = make()
        torch.set_default_dtype(torch.float32)
        RECIPES[recipe](model.to(torch.bfloat16).eval())
        if is_compiled:
            model.compile()
        with waiting():
            self._sample = self._run().flatten()[: 2**16].float().cpu().numpy()
        torch.cuda.empty_cache()

    def sample(self):
        return self._sample

    def ms(self, turn_s):
        """A step's time. The GPU always has the next step waiting, if the host can keep up."""
        self._run()
        torch.cuda.synchronize()
        started, steps = time.perf_counter(), 0
        while time.perf_counter() - started < turn_s:
            self._run()
            steps += 1
        torch.cuda.synchronize()
        return 1e3 * (time.perf_counter() - started) / steps


def race(label, sides, rounds=ROUNDS, turn_s=TURN_S):
    """A side is a function that calls one of a Side's methods, by its name."""
    # Random weights magnify what rounds differently. Unrelated results would give 1.4.
    harness.check_close({n: torch.from_numpy(ask("sample")) for n, ask in sides.items()}, 0.2)
    times = remote.race({name: partial(ask, "ms", turn_s) for name, ask in sides.items()}, rounds)
    remote.show(label, times, TORCHAO)


def compiled(cases):
    """Each side has a process of its own, so that they compile at once."""
    started = {
        (case, name): remote.start(Side, make, name, True)
        for case, (make, names) in cases.items()
        for name in names
    }
    with remote.ending(started):
        for ask in started.values():
            ask("sample")
        for case, (_, names) in cases.items():
            race(f"{case}, compiled", {name: started[case, name] for name in names})


def eager(cases, **turns):
    """The sides share a process, as the host's speed differs from one to the next."""

    def ask(side, method, *arguments):
        return getattr(side, method)(*arguments)

    for case, (make, names) in cases.items():
        race(f"{case}, eager", {name: partial(ask, Side(make, name)) for name in names}, **turns)


PARTS = {
    "compiled": partial(compiled, COMPILED),
    "torchao": partial(compiled, AGAINST_TORCHAO),
    "eager": partial(eager, EAGER),
    # Linear layers are a ninth of `encode`, so the host's swings hide them in a few long turns.
    "sentences": partial(eager, SENTENCES, rounds=75, turn_s=0.01),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(PARTS)}; default: all")
    print(harness.machine(), "with transformers", transformers.__version__)
    for part in parser.parse_args().parts or PARTS:
        PARTS[part]()
