"""Finding what the table lets a model fuse."""

import logging
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from torch import Tensor, nn

from lttune.torch.fusion import fused, joining
from lttune.torch.fusion.fused import FusedBlock, FusedSiblings, make_fused, multiply, prologue_of
from lttune.torch.fusion.table import TABLE, Block, Siblings
from lttune.torch.layers.stock import gate_of, stock_name


def fuse_module(module: nn.Module, glue: bool) -> None:
    entry = TABLE.get(stock_name(fused.MADE_FROM.get(type(module), [type(module)])[0]))
    children = module._modules
    if "forward" in vars(module):
        return
    if isinstance(entry, Siblings) and (glue or len(entry.layers) > 1):
        joining.rejoin(layers := [children.get(name) for name in entry.layers])
        if join := joining.join_of(layers):
            make_fused(module)
            if glue and not join.held.scheme.fp8 and len(set(join.sizes)) == 1:
                module._gate = gate_of(children.get(entry.activation))
    elif isinstance(entry, Block) and glue:
        make_fused(module)


def fuse_model(model: nn.Module, glue: bool) -> None:
    for module in model.modules():
        fuse_module(module, glue)
    if found := [layers for layers, _ in joined_calls(model)]:
        logging.getLogger("lttune").info("%d layers run as %d", sum(map(len, found)), len(found))
    else:
        asked, name = "glue" if glue else "fuse", type(model).__name__
        message = f"{asked}=True found no layers of {name} that it can join, so they run unfused"
        warnings.warn(message, stacklevel=3)


def joined_calls(model: nn.Module) -> Iterator[tuple[list[Any], Callable[[Tensor], None]]]:
    """The layers of each join, and a function that launches all that a model's call may."""
    blocks = [module for module in model.modules() if isinstance(module, FusedBlock)]
    norms = {reader: norm for block in blocks for norm, reader in block.readers()}

    def run(module: FusedSiblings, x: Tensor) -> None:
        multiply(module, x)
        if module in norms and (prologue := prologue_of(norms[module], x)):
            multiply(module, x, prologue)

    for module in model.modules():
        if isinstance(module, FusedSiblings) and joining.join_of(fused.siblings(module)):
            yield fused.siblings(module), partial(run, module)
