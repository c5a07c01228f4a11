"""Which of a model's layers `convert` swaps, and which it leaves in float."""

import warnings
from collections.abc import Collection
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import torch
from torch import nn

from lttune.errors import ArgumentError
from lttune.torch.layers import replacing
from lttune.torch.layers.module import Int8Module
from lttune.workloads.models.stacks import small_layers

_HEAD_NAMES = ("lm_head", "head", "output", "classifier")


class Selection(NamedTuple):
    """Modules by name. A shared one has several."""

    swapped: list[str]
    small: list[str]  # The layers that stay only because they cannot gain.
    kept: set[str]  # All that stays on purpose.


def select(
    model: nn.Module, skipped: Collection[str], *, head: bool = False, small: bool = False
) -> Selection:
    modules, heads = _modules(model), _within(_heads(model))
    adapters = _within(_adapters(model))
    staying = adapters if head else adapters | heads
    kept = {*skipped, *(name for name, module in modules.items() if module in staying)}
    free = [n for n, m in modules.items() if n and n not in kept and replacing.is_replaceable(m)]
    too_small = set() if small else _small_layers(model, heads | adapters)
    left = [name for name in free if modules[name] in too_small]
    return Selection([name for name in free if name not in left], left, kept | {*left})


def matching(model: nn.Module, patterns: Collection[str]) -> set[str]:
    """The modules whose name has a run of whole parts that matches one of the patterns."""
    names, skipped = list(_modules(model)), set()
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        if not isinstance(pattern, str):
            raise ArgumentError(f"skip must hold names, such as 'mlp.down_proj', not {pattern!r}")
        found = {name for name in names if fnmatchcase(f".{name}.", f"*.{pattern}.*")}
        if not found:
            warnings.warn(f"skip: {pattern!r} matches no part of the model", stacklevel=3)
        skipped |= found
    return skipped


def _modules(model: nn.Module) -> dict[str, nn.Module]:
    return dict(model.named_modules(remove_duplicate=False))


def _within(parts: list[Any]) -> set[nn.Module]:
    return {module for part in parts if isinstance(part, nn.Module) for module in part.modules()}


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


def _small_layers(model: nn.Module, apart: set[nn.Module]) -> set[nn.Module]:
    shapes = {m: own for m in model.modules() if m not in apart and (own := _shapes(m))}
    return small_layers(model, shapes)


def _shapes(module: nn.Module) -> list[torch.Size]:
    """Int8 layers count too, so that a second `convert` leaves what the first one left."""
    is_int8 = isinstance(module, Int8Module)
    weights = module.int8_weights() if is_int8 else replacing.weights_of(module)
    return [weight.shape for weight in weights.values()]
