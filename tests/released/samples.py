"""Writes a sample of each thing that a release stores, and the outputs that the models gave.

At a release, run: python -m tests.released.samples tests/data/released/RELEASE
"""

import gzip
import io
import sys
import tempfile
from contextlib import chdir
from functools import cache
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

import lttune
from lttune.cache.columns import COLUMNS
from lttune.cache.entry import Origin, Role, Settings, Source
from lttune.cache.writing import CacheFile
from lttune.core.plan import LtPlan, RawAlgorithm
from lttune.torch import Int8Linear, load, save
from tests.released import models

STATE_DICTS = ("plain", "rotated", "bfloat16", "schemes", "block-fused", "gpt2", "gpt2-rotated")
STATE_DICTS += ("experts", "experts-rotated", "bert")
PICKLES = ("plain", "rotated", "bfloat16", "schemes", "block-fused", "block-glued", "llama-fused")
PICKLES += ("llama-glued", "gpt2", "experts", "bert")
CHECKPOINTS = ("llama", "llama-rotated", "gpt2", "experts", "experts-rotated", "bert")
_TOKENS = torch.tensor([[2, 7, 4, 3]])
_CHOICES = torch.tensor([[0, 1], [1, 0]]), torch.tensor([[0.75, 0.25], [0.5, 0.5]])


def _store(value, path):
    torch.save(value, file := io.BytesIO())
    path.write_bytes(gzip.compress(file.getvalue(), mtime=0))


@cache
def _x(k, dtype):
    return torch.randn(2, k).to(dtype)


def _calls(model, dtype):
    """By a module's name, its arguments and its output. The whole model's name is empty."""
    is_transformer = hasattr(model, "config")
    given = {"": (_TOKENS if is_transformer else _x(72, dtype),)}
    for name, module in model.named_modules():
        if isinstance(module, Int8Linear):
            given[name] = (_x(module.in_features, dtype),)
        elif name.endswith(".experts"):
            given[name] = (_x(64, dtype), *_CHOICES)
    found = {name: model.get_submodule(name)(*arguments) for name, arguments in given.items()}
    return {n: (given[n], getattr(y, "logits", y).clone()) for n, y in found.items()}


def _static_llama():
    model = models.transformer("LlamaForCausalLM")
    for name, old in list(model.model.named_modules()):
        if isinstance(old, torch.nn.Linear):
            new = models.int8_layer(old.in_features, old.out_features, **models.SCHEMES[-1])
            new.bias = None
            model.model.set_submodule(name, new)
    return model


def _fp8_llama():
    """Only `load` makes fp8 layers, so an int8 checkpoint is made into an fp8 one for it."""
    with tempfile.TemporaryDirectory() as folder, chdir(folder):  # The model notes its path.
        save(models.CONVERTED["llama"](), ".")
        config, weights = Path("config.json"), Path("model.safetensors")
        config.write_text(config.read_text().replace('"int"', '"float"'))
        as_fp8 = {
            key: value.to(torch.float8_e4m3fn) if value.dtype == torch.int8 else value.clone()
            for key, value in load_file(weights).items()
        }
        save_file(as_fp8, weights, {"format": "pt"})
        return load(".")


@torch.no_grad()
def write_models(folder):
    torch.manual_seed(0)
    made = {name: make() for name, make in models.CONVERTED.items()}
    made |= {"llama-static": _static_llama(), "llama-fp8": _fp8_llama()}
    made["experts-stacked"] = made["experts"]
    for name in STATE_DICTS:
        _store(made[name].state_dict(), folder / f"{name}.state.pt.gz")
    for name in (*PICKLES, "llama-fp8"):
        _store(made[name], folder / f"{name}.pickle.pt.gz")
    for name in (*CHECKPOINTS, "llama-static", "llama-fp8"):
        save(made[name], folder / name)
    save(made["experts"], folder / "experts-stacked", save_original_format=False)
    for family in models.FAMILIES:
        _store(models.transformer(family, hidden_size=4), folder / f"{family}.float.pt.gz")
    calls = {
        name: _calls(model, torch.bfloat16 if name == "bfloat16" else torch.float32)
        for name, model in made.items()
    }
    classes = {name: type(model).__name__ for name, model in made.items()}
    _store({"calls": calls, "classes": classes}, folder / "outputs.pt.gz")


def _cache_rows():
    """The rows of the first samples, each in every variant of its operation."""
    earlier = Path(__file__).parents[1] / "data" / "released"
    rows = [row for path in sorted(earlier.glob("cache-*.csv")) for row in lttune.load(path)]
    fp8 = ("bias", "row_scales", "row_scales_bias")
    variants = {
        ("gemm", "bfloat16"): ("bias",),
        ("gemm", "float8_e4m3fn"): (*fp8, *(f"constant_weights_{each}" for each in fp8)),
        ("gemm_dequant", "int8"): ("constant_weights",),
    }
    for row in rows:
        yield row
        for variant in variants.get((row.problem.op, row.problem.dtype), ()):
            yield row._replace(problem=row.problem._replace(variant=variant))
        if row.problem.dtype == "float8_e4m3fn":
            yield row._replace(role=Role.CUBLASLT)
    first = next(row for row in rows if isinstance(row.plan, LtPlan) and row.role == Role.PADDLE)
    other = Origin(Source.MEASURED, "NVIDIA A100", "12.8.4", Settings(0, True, True))
    yield first._replace(origin=other, raw=RawAlgorithm(12080, (21, 2**64 - 1, 0, 1, 2, 3, 4, 5)))
    yield first._replace(origin=Origin(), extra=(("note", "=mine, on\ntwo lines"),))


def write_cache(path):
    path.write_text(",".join([*COLUMNS, "note"]) + "\n")
    CacheFile(path).append(_cache_rows())
    Path(f"{path}.lock").unlink()


if __name__ == "__main__":
    target = Path(sys.argv[1])
    target.mkdir(parents=True)
    write_cache(target / "cache.csv")
    write_models(target)
