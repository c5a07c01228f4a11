"""A whole check, from a model's name to the findings."""

import glob
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from lttune.check import accuracy, costs, fp8, speed, stand_ins
from lttune.check.batches import Batch, batches_of, tokenized
from lttune.check.findings import FP8_BLOCKS, FP8_ROWS, INT8, Cost, Findings, Timing
from lttune.check.loading import open_model
from lttune.check.stand_ins import Format, StandIn
from lttune.check.text import BUILT_IN, DEFAULT_TOKENS, read_text
from lttune.cuda import driver
from lttune.errors import ArgumentError, Error, SetupError
from lttune.torch import convert
from lttune.torch.layers.replacing import weights_of

# It takes the name of a stage, and the share of that which is done.
Progress = Callable[[str, float], None]
_SUGGESTED_LAYERS, _RANKING_ROWS = 3, 2


def check(
    name: str,
    text_file: Path | None = None,
    *,
    most_tokens: int = DEFAULT_TOKENS,
    skip: Sequence[str] = (),
    rotate: bool = True,
    progress: Progress = lambda *_: None,
) -> Findings:
    text, label = read_text(text_file or BUILT_IN), str(text_file or "the built-in text")
    subject, notes = open_model(name), list[str]()
    gpu = _gpu_name(notes)
    device = torch.device("cuda" if gpu else "cpu")
    tokens = tokenized(subject, text, label, most_tokens)
    model = subject.load()
    batches = batches_of(subject, tokens, model, device)
    formats: dict[str, Format] = {
        INT8: partial(convert, rotate=rotate),
        FP8_BLOCKS: partial(fp8.simulated, fp8.BLOCK_SCALES),
        FP8_ROWS: partial(fp8.simulated, fp8.ROW_SCALES),
    }
    with torch.no_grad(), _running(name):
        if not (layers := stand_ins.install(model, skip, device)):
            raise ArgumentError(
                f"convert would replace no layer of {name}{'; skip less' * bool(skip)}"
            )
        passes = len(batches) * (1 + len(formats))
        with _counting(layers, passes, partial(progress, "Comparing")) as calls:
            found = accuracy.measure(model, layers, batches, formats)
        with _counting(layers, 2, partial(progress, "Ranking layers")):
            ranked = _ranked(model, layers, batches[0], formats[INT8], notes)
        per_pass = Counter({layer: math.ceil(count / passes) for layer, count in calls.items()})
        timings = _timings(per_pass, rotate, notes, partial(progress, "Timing")) if gpu else []
    return Findings(
        model=name,
        is_masked=subject.is_masked,
        text=label,
        tokens=len(tokens),
        judged_tokens=accuracy.judged_count(batches),
        rotate=rotate,
        skip=list(skip),
        int8_layers=len(layers),
        int8_share=_int8_share(model, layers, notes),
        accuracy=found,
        costs=ranked,
        suggested_skip=[*skip, *(glob.escape(cost.layer) for cost in ranked[:_SUGGESTED_LAYERS])],
        gpu=gpu,
        speed=timings,
        notes=notes,
    )


def _gpu_name(notes: list[str]) -> str | None:
    try:
        if torch.cuda.is_available():
            return driver.current_gpu().name
        notes.append("Speed is not measured, as PyTorch sees no GPU.")
    except SetupError as error:
        notes.append(f"Speed is not measured: {error}")
    return None


@contextmanager
def _running(name: str) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        remedy = "free some, or set CUDA_VISIBLE_DEVICES= to check the accuracy on the CPU"
        raise SetupError(f"the GPU is out of memory; {remedy}") from None
    except Error:
        raise
    except Exception as error:  # A model's own code may raise anything.
        raise Error(f"cannot run {name}: {_cause(error)}") from error


def _cause(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split()):.300}"


@contextmanager
def _counting(
    layers: dict[str, StandIn], passes: int, tell: Callable[[float], None]
) -> Iterator[Counter[StandIn]]:
    """Counts each layer's calls, and tells how far that many passes through the model are."""
    calls: Counter[StandIn] = Counter()

    def count(layer: StandIn, _: Any) -> None:
        calls[layer] += 1
        tell(min(calls.total() / (passes * len(layers)), 1))

    hooks = [layer.register_forward_pre_hook(count) for layer in layers.values()]
    yield calls
    for hook in hooks:
        hook.remove()


def _ranked(
    model: nn.Module, layers: dict[str, StandIn], batch: Batch, int8: Format, notes: list[str]
) -> list[Cost]:
    try:
        kls = costs.estimate(model, layers, batch.first(_RANKING_ROWS), int8)
    except RuntimeError as error:  # Not every model has a gradient.
        notes.append(f"The layers are not ranked, as a backward pass fails: {_cause(error)}")
        return []
    total = sum(kls.values())
    found = (Cost(name, kl / total) for name, kl in kls.items() if kl > 0)
    return sorted(found, key=lambda cost: -cost.share)


def _int8_share(model: nn.Module, layers: dict[str, StandIn], notes: list[str]) -> float:
    stored = {m.stored if isinstance(m, StandIn) else m for m in model.modules()}
    sizes = {
        layer: sum(p.numel() for p in layer.parameters(recurse=False) if p.dim() > 1)
        for layer in stored
        if not isinstance(layer, nn.Embedding)
    }
    converted = sum(sizes[layer] for layer in {each.stored for each in layers.values()})
    if sum(sizes[layer] for layer in sizes if not weights_of(layer)) > converted:
        kind = type(max(sizes, key=lambda layer: 0 if weights_of(layer) else sizes[layer]))
        notes.append(f"convert cannot replace {kind.__name__}, so it is in float on every side.")
    return float(converted / sum(sizes.values()))


def _timings(
    calls: Counter[StandIn], rotate: bool, notes: list[str], tell: Callable[[float], None]
) -> list[Timing]:
    shapes: Counter[speed.Shape] = Counter()
    dense = [layer for layer in calls if "weight" in weights_of(layer.stored)]
    for layer in dense:
        n, k = weights_of(layer.stored)["weight"].shape
        shapes[speed.Shape(k, n, layer.stored.bias is not None)] += calls[layer]
    if len(dense) < len(calls):
        notes.append("The times leave out the experts.")
    if not shapes:
        return []
    if reason := speed.why_no_fp8(list(shapes)):
        notes.append(f"fp8 is not timed: {reason}.")
    return speed.time_layers(shapes, rotate, not reason, tell)
