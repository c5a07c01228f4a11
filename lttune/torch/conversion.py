"""Replacing a model's linear layers."""

import logging
import warnings
from collections import Counter
from collections.abc import Collection
from fnmatch import fnmatchcase
from typing import Any

from torch import nn

from lttune.core.layer import Weight
from lttune.core.resources import FilePath
from lttune.core.scheme import WIDE_ROTATION, rotation_of
from lttune.errors import ArgumentError
from lttune.torch.checkpoints import adopting, saving
from lttune.torch.fusion.fusing import fuse_model
from lttune.torch.layers import replacing
from lttune.torch.layers.module import Int8Module, use_cache
from lttune.torch.weight import Int8Weight

_HEAD_NAMES = ("lm_head", "head", "output", "classifier")
_TOO_LATE_TO_ROTATE = "rotate=True needs float weights, and this model's are quantised"
_log = logging.getLogger("lttune")


def convert(
    model: nn.Module,
    *,
    head: bool = False,
    skip: Collection[str] = (),
    cache: FilePath | None = None,
    rotate: bool | int | None = None,
    fuse: bool = False,
    glue: bool = False,
) -> nn.Module:
    """Replace each linear layer of `model` with an Int8Linear, in place, and return the model.

    transformers' stacked experts become int8 too.

    The output head stays unless `head` is true: the model's `get_output_embeddings()`, or its own
    child named lm_head, head, output or classifier. So do the layers and blocks in `skip`, whose
    names may hold the shell's wildcards. Adapters stay too.

    Weights and inputs are rotated, which spreads their outliers before they are rounded, unless
    `rotate` is False. `fuse` runs siblings that read the same input as one GEMM, with the same
    result. `glue` does that, and also moves the RMSNorm before such a GEMM and the gate after it
    into our kernels, which round those less often.

    A compressed-tensors model that transformers has loaded gets the layers of its checkpoint.
    """
    rotation = rotation_of(True if rotate is None else rotate, WIDE_ROTATION)

    def quantized(old: nn.Module) -> Int8Module:
        floats = replacing.weights_of(old).items()
        weights = {name: Int8Weight.of(Weight(w, None, rotation=rotation)) for name, w in floats}
        return replacing.int8_layer(old, weights)

    if replacing.weights_of(model):
        return convert(nn.Sequential(model), cache=cache, rotate=rotate)[0]
    skipped = _skipped(model, [skip] if isinstance(skip, str) else skip)
    adopting.refuse_misread(model)
    if adopting.is_checkpoint(model):
        if rotate:
            raise ArgumentError(_TOO_LATE_TO_ROTATE)
        adopting.adopt(model, skipped)
        kept = set(_modules(model))
    else:
        kept = skipped | _within(model, _adapters(model) + ([] if head else _heads(model)))
        places: dict[int, list[str]] = {}
        for name, module in _modules(model).items():
            if name and name not in kept and replacing.is_replaceable(module):
                places.setdefault(id(module), []).append(name)
        weights = (p for p in model.parameters() if isinstance(p, Int8Weight))
        if rotate and not places and not all(weight.rotation for weight in weights):
            raise ArgumentError(_TOO_LATE_TO_ROTATE)
        # Only by name, so that each layer's old weights are freed before the next is made.
        for names in places.values():
            replacing.replace(model, names, quantized)
    use_cache(model, cache)
    saving.redirect_save_pretrained(model)
    _report_share(model, kept)
    if fuse or glue:
        fuse_model(model, glue)
    return model


def _modules(model: nn.Module) -> dict[str, nn.Module]:
    return dict(model.named_modules(remove_duplicate=False))


def _within(model: nn.Module, parts: list[Any]) -> set[str]:
    inside = {module for part in parts if isinstance(part, nn.Module) for module in part.modules()}
    return {name for name, module in _modules(model).items() if module in inside}


def _heads(model: nn.Module) -> list[Any]:
    """A head is one layer, perhaps under an adapter."""
    heads = [getattr(model, name, None) for name in _HEAD_NAMES]
    heads += [model.get_output_embeddings()] if hasattr(model, "get_output_embeddings") else []
    layers = (getattr(head, "base_layer", head) for head in heads if isinstance(head, nn.Module))
    return [layer for layer in layers if not any(layer.children())]


def _adapters(model: nn.Module) -> list[Any]:
    """The parts that peft trains, swaps and saves. Its wrappers list them."""
    listed = ((m, getattr(type(m), "adapter_layer_names", ())) for m in model.modules())
    found = [getattr(module, name, None) for module, names in listed for name in names]
    wrappers = (module for module in model.modules() if hasattr(module, "peft_config"))
    return found + [wrapper._modules.get("prompt_encoder") for wrapper in wrappers]


def _skipped(model: nn.Module, patterns: Collection[str]) -> set[str]:
    """The modules whose name has a run of whole parts that matches one of the patterns."""
    names, skipped = list(_modules(model)), set()
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise ArgumentError(f"skip must hold names, such as 'mlp.down_proj', not {pattern!r}")
        found = {name for name in names if fnmatchcase(f".{name}.", f"*.{pattern}.*")}
        if not found:
            warnings.warn(f"skip: {pattern!r} matches no part of the model", stacklevel=3)
        skipped |= found
    return skipped


def _report_share(model: nn.Module, kept: set[str]) -> None:
    """Embeddings and vectors do not count: no GEMM reads them."""
    converted, total = 0, 0
    missed: Counter[str] = Counter()
    for name, module in model.named_modules():
        if isinstance(module, Int8Module):
            converted += sum(weight.numel() for weight in module.int8_weights().values())
        elif not isinstance(module, nn.Embedding | nn.EmbeddingBag):
            matrices = (p for p in module.parameters(recurse=False) if not nn.parameter.is_lazy(p))
            size = sum(p.numel() for p in matrices if p.dim() > 1)
            total += size
            missed[type(module).__name__] += 0 if name in kept else size
    share = f"{converted / max(converted + total, 1):.0%} of the model's weights are int8"
    _log.info("%s, not counting embeddings", share)
    if missed.total() > converted:
        ((kind, _),) = missed.most_common(1)
        warnings.warn(f"only {share}: convert cannot replace {kind}", stacklevel=3)
