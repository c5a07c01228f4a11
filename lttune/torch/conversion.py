"""Replacing a model's linear layers."""

import logging
import warnings
from collections import Counter
from collections.abc import Collection
from functools import partial
from typing import Any

from torch import nn

from lttune.core.layer import Weight
from lttune.core.resources import FilePath
from lttune.core.scheme import WIDE_ROTATION, rotation_of
from lttune.errors import ArgumentError
from lttune.torch import selection
from lttune.torch.checkpoints import adopting, saving
from lttune.torch.fusion.fusing import fuse_model
from lttune.torch.layers import replacing
from lttune.torch.layers.module import Int8Module, check_module, use_cache
from lttune.torch.selection import Selection
from lttune.torch.weight import Int8Weight
from lttune.workloads.models.names import kind as layer_kind

_TOO_LATE_TO_ROTATE = "rotate=True needs float weights, and this model's are quantised"
_log = logging.getLogger("lttune")


def convert(
    model: nn.Module,
    *,
    head: bool = False,
    small: bool = False,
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

    In a model that is mostly stacks of blocks, the layers outside those and the very narrow ones
    would add error and save no time. They stay unless `small` is true.

    Weights and inputs are rotated, which spreads their outliers before they are rounded, unless
    `rotate` is False. `fuse` runs siblings that read the same input as one GEMM, with the same
    result. `glue` does that, and also moves the RMSNorm before such a GEMM and the gate after it
    into our kernels, which round those less often.

    A compressed-tensors model that transformers has loaded gets the layers of its checkpoint.
    """
    rotation = rotation_of(True if rotate is None else rotate, WIDE_ROTATION)
    check_module(model)
    if replacing.weights_of(model):
        return convert(nn.Sequential(model), cache=cache, rotate=rotate)[0]
    skipped = selection.matching(model, skip)
    adopting.refuse_misread(model)
    if adopting.is_checkpoint(model):
        if rotate:
            raise ArgumentError(_TOO_LATE_TO_ROTATE)
        adopting.adopt(model, skipped)
        chosen = Selection([], [], {name for name, _ in model.named_modules()})
    else:
        chosen = selection.select(model, skipped, head=head, small=small)
        weights = (p for p in model.parameters() if isinstance(p, Int8Weight))
        if rotate and not chosen.swapped and not all(weight.rotation for weight in weights):
            raise ArgumentError(_TOO_LATE_TO_ROTATE)
        places: dict[int, list[str]] = {}
        for name in chosen.swapped:
            places.setdefault(id(model.get_submodule(name)), []).append(name)
        # Only by name, so that each layer's old weights are freed before the next is made.
        for names in places.values():
            replacing.replace(model, names, partial(_quantized, rotation))
    for parent, _, child in (name.rpartition(".") for name in chosen.small):
        hook = partial(_follow_state, child, cache)
        model.get_submodule(parent).register_load_state_dict_pre_hook(hook)
    use_cache(model, cache)
    saving.redirect_save_pretrained(model)
    _report(model, chosen)
    if fuse or glue:
        fuse_model(model, glue)
    return model


def _quantized(rotation: int, old: nn.Module) -> Int8Module:
    floats = replacing.weights_of(old).items()
    weights = {name: Int8Weight.of(Weight(w, None, rotation=rotation)) for name, w in floats}
    return replacing.int8_layer(old, weights)


def _follow_state(
    child: str, cache: Any, parent: nn.Module, state: dict[str, Any], prefix: str, *_: Any
) -> None:
    """Before a load, swap a small layer that the state_dict has in int8. Pickles name this hook."""
    for name, layer in list(parent.named_modules()):  # An adapter may have wrapped it since.
        key = f"{prefix}{name}.weight"
        is_int8 = isinstance(state.get(key), Int8Weight) or f"{key}_scale" in state
        if name.partition(".")[0] == child and is_int8 and replacing.is_replaceable(layer):
            replacing.replace(parent, [name], partial(_quantized, 0))
            use_cache(parent.get_submodule(name), cache)


def _report(model: nn.Module, chosen: Selection) -> None:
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
            missed[type(module).__name__] += 0 if name in chosen.kept else size
    share = f"{converted / max(converted + total, 1):.0%} of the model's weights are int8"
    _log.info("%s, not counting embeddings", share)
    if chosen.small:
        names = dict.fromkeys(map(layer_kind, chosen.small))
        _log.info("these small layers stay in float, unless small=True: %s", ", ".join(names))
    if missed.total() > converted:
        ((kind, _),) = missed.most_common(1)
        warnings.warn(f"only {share}: convert cannot replace {kind}", stacklevel=3)
