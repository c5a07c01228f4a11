"""Taking what follows one of our linear operators into its GEMM."""

from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch._inductor import pattern_matcher
from torch.fx import Node

from lttune.torch import plain
from lttune.torch.graph.nodes import (
    add_linear,
    add_reshape,
    aten,
    is_call,
    keeps_rows,
    sole_reader,
    value,
)
from lttune.torch.linear import LINEAR, named_arguments


@cache
def _pattern(name: str, dtype: torch.dtype, parts: tuple[str, ...]) -> Any:
    """Each release of PyTorch decomposes an activation in its own way, so it is traced."""

    def activated(y: Tensor, *ups: Tensor) -> Tensor:
        return plain.ACTIVATIONS[name](y) * ups[0] if ups else plain.ACTIVATIONS[name](y)

    with torch._subclasses.FakeTensorMode():
        traced = pattern_matcher.fwd_only(activated, [torch.empty(2, dtype=dtype) for _ in parts])
    return pattern_matcher.fx_to_pattern(traced, argnames=parts)


def _activation(result: Node, *parts: str) -> tuple[str, dict[str, Node]]:
    """The one that gives this result, if any, and its arguments, which nothing else may read."""
    for name in plain.ACTIVATIONS:
        match = _pattern(name, value(result).dtype, parts).match(result)
        if match and all(set(part.users) <= set(match.nodes) for part in match.kwargs.values()):
            return name, match.kwargs
    return "", {}


def _take(node: Node, whole: Node, result: Node, **option: str) -> None:
    """`whole` is the node, or a reshape of it."""
    *rest, weight, prologue, epilogue = named_arguments(node.args)
    if value(weight.w).dtype == torch.int8 and not (epilogue.gate or epilogue.activation):
        (y,) = add_linear(node, *rest, weight, prologue, epilogue._replace(**option))
        result.replace_all_uses_with(y if whole is node else add_reshape(y, whole))


def _is_half(part: Node, whole: Node, half: int) -> bool:
    if not is_call(part, aten.slice.Tensor) or part.args[0] is not whole or len(part.args) != 4:
        return False
    (_, axis, start, stop), shape = part.args, value(whole).shape
    if not all(isinstance(each, int) for each in (start, stop, shape[-1])):
        return False
    n, columns = shape[-1] // 2, range(shape[-1])
    return axis in (-1, len(shape) - 1) and columns[start:stop] == columns[half * n :][:n]


def take_gate(node: Node) -> None:
    """The one that alone reads the node's result."""
    whole: Any = sole_reader(node) if keeps_rows(sole_reader(node)) else node
    gates, ups = ([part for part in whole.users if _is_half(part, whole, at)] for at in (0, 1))
    if len(whole.users) != 2 or not (gates and ups) or value(node).shape[-1] % 2:
        return
    if product := sole_reader(ups[0]):
        name, parts = _activation(product, "gates", "ups")
        if parts == {"gates": gates[0], "ups": ups[0]}:
            _take(node, whole, product, gate=name)


def take_activation(reader: Node) -> None:
    """The one before this operator. Before anything else, Inductor could join it to its reader."""
    x = reader.args[0]
    name, parts = _activation(result := x.args[0] if keeps_rows(x) else x, "y")
    if name:
        whole = parts["y"]
        node = whole.args[0] if keeps_rows(whole) and sole_reader(whole.args[0]) else whole
        if is_call(node, LINEAR):
            _take(node, whole, result, activation=name)
