"""The layers of a PyTorch model that are too small to gain from int8.

This module imports PyTorch. Here, only the process that `building` starts may import it.
"""

from collections import Counter
from collections.abc import Mapping, Sequence

import torch
from torch import nn

# A narrow layer has a K or an N under the first, and the other is over the second times as large.
# Even one attention head is not narrow, so k and v stay with q, which they share a GEMM with.
_NARROW_SIZE, _NARROW_RATIO = 64, 16

_Shapes = Mapping[nn.Module, Sequence[torch.Size]]  # Of each layer's weights.


def small_layers(model: nn.Module, shapes: _Shapes) -> set[nn.Module]:
    """In a model that is mostly stacks of blocks: the layers outside them, and the narrow ones.

    They take next to none of the time. But all of the signal passes through a layer at an end,
    whereas a block only adds to it, and a narrow layer steers others, as a router does.
    """
    stacks = (module for module in model.modules() if _is_stack(module, shapes))
    stacked = shapes.keys() & {module for stack in stacks for module in stack.modules()}
    ends = shapes.keys() - stacked
    inside, outside = (sum(s.numel() for m in part for s in shapes[m]) for part in (stacked, ends))
    if inside <= outside:
        return set()
    return ends | {layer for layer in stacked if all(map(_is_narrow, shapes[layer]))}


def _is_stack(module: nn.Module, shapes: _Shapes) -> bool:
    """A list of blocks, which are modules with several layers. A Sequential may as well chain a
    model's different parts, so it must repeat a class of block."""
    if not isinstance(module, nn.ModuleList | nn.Sequential):
        return False
    blocks = (child for child in module.children() if len(shapes.keys() & child.modules()) > 1)
    most = max(Counter(map(type, blocks)).values(), default=0)
    return most >= (1 if isinstance(module, nn.ModuleList) else 2)


def _is_narrow(shape: torch.Size) -> bool:
    short, long = sorted(shape[-2:])
    return bool(short < _NARROW_SIZE and short * _NARROW_RATIO < long)
