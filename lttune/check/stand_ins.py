"""One stored copy of a model that runs in float32, and in any 8-bit format.

Each layer with a matrix gives way to a stand-in, which builds the layer in the format of the
moment, calls it and drops it. In bfloat16, the rest of a model would add as much noise as int8.
"""

import copy
from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from lttune.torch import selection

# It takes a float32 layer, and returns what runs in its place.
Format = Callable[[Any], Callable[..., Tensor]]

# A head may be half of a small model, so it is widened this many weights at a time.
_STEP = 2**24
# Weights that would take more of a GPU's free memory stay on the host, and are sent for each call.
_MAX_GPU_SHARE = 0.6

# With a gradient, this keeps only a function's arguments, and calls it again for the rest.
recomputed = partial(checkpoint, use_reentrant=False, preserve_rng_state=False)


class StandIn(nn.Module):  # type: ignore[misc]  # PyTorch is optional, so untyped here.
    def __init__(self, stored: nn.Module) -> None:
        super().__init__()
        object.__setattr__(self, "stored", stored)  # No child, so that `to` leaves it alone.
        self.format: Format | None = None
        self.marker = nn.Parameter(torch.zeros(()), requires_grad=False)  # It shows the device.

    def widened(self) -> Any:
        layer = copy.copy(self.stored)
        layer._parameters = {
            name: None if p is None else nn.Parameter(p.to(self.marker.device).float(), False)
            for name, p in layer._parameters.items()
        }
        return layer

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self.format:
            return self.format(self.widened())(*args, **kwargs)
        if isinstance(self.stored, nn.Embedding):
            return self.stored(*args, **kwargs).float()
        if type(self.stored) is nn.Linear:
            return _linear_in_steps(self.stored, *args)
        return self.widened()(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        """Some models read a layer's weight and never call it."""
        if name in self._parameters or not hasattr(self.stored, name):
            return super().__getattr__(name)
        if not isinstance(value := getattr(self.stored, name), Tensor) and not callable(value):
            return value
        layer = self.widened()
        return getattr(self.format(layer) if self.format else layer, name, getattr(layer, name))


def _linear_in_steps(layer: nn.Linear, x: Tensor) -> Tensor:
    def step(x: Tensor, w: Tensor) -> Tensor:
        return x @ w.to(x.device).float().T

    parts = [recomputed(step, x, w) for w in layer.weight.split(1 + _STEP // layer.in_features)]
    y = torch.cat(parts, -1)
    return y if layer.bias is None else y.add_(layer.bias.to(x.device))


def _is_layer(module: nn.Module) -> bool:
    own = list(module.parameters(recurse=False))
    is_alone = len(own) == len(list(module.parameters())) and not list(module.buffers())
    return isinstance(module, nn.Embedding) or (is_alone and any(p.dim() > 1 for p in own))


def install(model: nn.Module, skip: Collection[str], device: torch.device) -> dict[str, StandIn]:
    """Returns the stand-ins of the layers that `convert` would replace, by name."""
    names = selection.select(model, selection.matching(model, skip)).swapped
    size_bytes = sum(p.nbytes for p in model.parameters())
    fits = device.type == "cpu" or size_bytes < _MAX_GPU_SHARE * torch.cuda.mem_get_info(device)[0]
    modules = model.named_modules(remove_duplicate=False)
    for name, layer in [(name, module) for name, module in modules if _is_layer(module)]:
        stays = not fits and not isinstance(layer, nn.Embedding)
        model.set_submodule(name, StandIn(layer if stays else layer.to(device)))
    model.to(device).float()
    return {name: model.get_submodule(name) for name in names}


def use(layers: dict[str, StandIn], chosen: Format | None) -> None:
    for layer in layers.values():
        layer.format = chosen
