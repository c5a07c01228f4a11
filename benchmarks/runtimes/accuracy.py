"""How far int8 moves real models from float32, on the CPU: python -m benchmarks.runtimes.accuracy

The CPU path gives each layer the kernels' bits. It needs the transformers extra, and downloads the
two models. The text is the English of Python's language reference, which ships with Python.
"""

import copy
import re
from pydoc_data.topics import topics

import torch
import transformers

import lttune.torch

MODELS = ("HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2")
TOPICS = ("objects", "execmodel", "exceptions")
SEQUENCES, LENGTH = 3, 512
TARGET_KL = 0.005  # For the first model, with rotate=True.


def prose():
    """Paragraphs, without the headings' rules, the indented examples or the line breaks."""
    paragraphs = (part for topic in TOPICS for part in topics[topic].split("\n\n"))
    sentences = (part for part in paragraphs if re.fullmatch(r"[A-Z].*\.", part, re.DOTALL))
    return "\n\n".join(" ".join(part.split()) for part in sentences)


@torch.no_grad()
def log_probabilities(model, tokens):
    return torch.cat([model(row[None]).logits[0].log_softmax(-1) for row in tokens])


def main():
    print(f"{'model':36} {'rotate':6} {'KL':>7} {'same top token':>15}")
    for name in MODELS:
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        tokens = transformers.AutoTokenizer.from_pretrained(name)(prose(), verbose=False).input_ids
        tokens = torch.tensor(tokens[: SEQUENCES * LENGTH]).view(SEQUENCES, LENGTH)
        exact = log_probabilities(model, tokens)
        for rotate in False, True:
            converted = lttune.torch.convert(copy.deepcopy(model), rotate=rotate)
            found = log_probabilities(converted, tokens)
            kl = torch.nn.functional.kl_div(found, exact, reduction="batchmean", log_target=True)
            same = (found.argmax(-1) == exact.argmax(-1)).float().mean()
            target = f"  (target: KL at most {TARGET_KL})" * (rotate and name == MODELS[0])
            print(f"{name:36} {rotate!s:6} {kl:7.4f} {same:15.1%}{target}", flush=True)


if __name__ == "__main__":
    main()
