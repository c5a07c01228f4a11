"""Fusion in a compiled model: a pass over Inductor's graph, which knows no model.

Each of our linear operators takes in the norm that only our operators read, and the gate that
alone reads its result.
"""

from collections.abc import Callable
from functools import cache
from operator import getitem
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._inductor import pattern_matcher
from torch.fx import Graph, Node

from lttune.core.layer import Prologue
from lttune.torch import plain
from lttune.torch.linear import LINEAR, named_arguments, operator_call

aten = torch.ops.aten


class Norm(NamedTuple):
    """An RMSNorm in a graph, of x or of its sum with a residual."""

    x: Node
    weight: Node
    eps: float
    residual: Node | None = None
    sums: Node | None = None  # If anything reads them.


def fuse(graph: Graph, norm_of: Callable[[Node], Norm | None]) -> None:
    """`norm_of` gives the norm whose result a node is."""
    for node in graph.find_nodes(op="call_function", target=LINEAR):
        _take_gate(node)
    graph.eliminate_dead_code()
    for node in graph.find_nodes(op="call_function", target=LINEAR):
        if _keeps_rows(x := node.args[0]) and norm_of(x.args[0]):
            _reshape_afterwards(node)
    graph.eliminate_dead_code()
    inputs = [node.args[0] for node in graph.find_nodes(op="call_function", target=LINEAR)]
    for x in dict.fromkeys(inputs):
        if (norm := norm_of(x)) and all(_may_take_norm(reader, x) for reader in x.users):
            _take_norm(x, norm if norm.residual else _with_residual(norm))
    pattern_matcher.stable_topological_sort(graph)
    graph.eliminate_dead_code()


def _value(node: Node) -> Any:
    """The fake tensor that stands for its result."""
    return node.meta["val"]


def _add(after: Node, target: Any, arguments: tuple[Any, ...], value: Any) -> Node:
    with after.graph.inserting_after(after):
        node = after.graph.call_function(target, arguments)
    node.meta["val"] = value
    return node


def _is(node: Any, target: Any) -> bool:
    return isinstance(node, Node) and node.target is target


def _keeps_rows(node: Any) -> bool:
    """Whether it is a reshape that leaves the last dimension as it is."""
    if not (_is(node, aten.reshape.default) or _is(node, aten.view.default)):
        return False
    return str(_value(node).shape[-1:]) == str(_value(node.args[0]).shape[-1:])


def _add_reshape(after: Node, y: Node, like: Node, value: Any) -> Node:
    """To the leading dimensions that the reshape `like` gives."""
    return _add(after, aten.reshape.default, (y, [*like.args[1][:-1], value.shape[-1]]), value)


def _reshape_afterwards(node: Node) -> None:
    """Our operator takes any leading dimensions, so it can read what lies before a reshape."""
    reshape, y = node.args[0], _value(node)
    value = y.new_empty(*_value(x := reshape.args[0]).shape[:-1], y.shape[-1])
    product = _add(node, LINEAR, (x, *node.args[1:]), value)
    node.replace_all_uses_with(_add_reshape(product, product, reshape, y))


@cache
def _pattern(gate: str, dtype: torch.dtype) -> Any:
    """Each release of PyTorch decomposes an activation in its own way, so it is traced."""

    def gated(gates: Tensor, ups: Tensor) -> Tensor:
        return plain.ACTIVATIONS[gate](gates) * ups

    with torch._subclasses.FakeTensorMode():
        traced = pattern_matcher.fwd_only(gated, [torch.empty(2, dtype=dtype) for _ in range(2)])
    return pattern_matcher.fx_to_pattern(traced, argnames=["gates", "ups"])


def _is_half(part: Node, whole: Node, half: int) -> bool:
    if not _is(part, aten.slice.Tensor) or part.args[0] is not whole or len(part.args) != 4:
        return False
    (_, axis, start, stop), shape = part.args, _value(whole).shape
    if not all(isinstance(each, int) for each in (start, stop, shape[-1])):
        return False
    n, columns = shape[-1] // 2, range(shape[-1])
    return axis in (-1, len(shape) - 1) and columns[start:stop] == columns[half * n :][:n]


def _sole_reader(node: Node) -> Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def _take_gate(node: Node) -> None:
    x, cache, weight, prologue, epilogue = named_arguments(node.args)
    whole: Any = _sole_reader(node) if _keeps_rows(_sole_reader(node)) else node
    gates, ups = ([part for part in whole.users if _is_half(part, whole, at)] for at in (0, 1))
    if len(whole.users) != 2 or not (gates and ups) or _value(node).shape[-1] % 2:
        return
    product, activation = _sole_reader(ups[0]), set(gates[0].users)
    if product is None or epilogue.gate or _value(weight.w).dtype != torch.int8:
        return
    for gate in plain.ACTIVATIONS:
        match = _pattern(gate, _value(node).dtype).match(product)
        is_whole = match and activation <= set(match.nodes)
        if is_whole and match.kwargs == {"gates": gates[0], "ups": ups[0]}:
            call = operator_call(x, cache, weight, prologue, epilogue._replace(gate=gate))
            value = _value(product)
            y = _add(node, *call, value.new_empty(*_value(node).shape[:-1], value.shape[-1]))
            product.replace_all_uses_with(
                y if whole is node else _add_reshape(whole, y, whole, value)
            )
            return


def _may_take_norm(reader: Node, x: Node) -> bool:
    if not _is(reader, LINEAR) or reader.args.count(x) != 1:
        return False
    own_x, _, weight, prologue, _ = named_arguments(reader.args)
    is_by_token = weight.x_scale is None and not weight.per_tensor
    return own_x is x and is_by_token and prologue.norm_weight is None


def _less_one(weight: Node) -> Node | None:
    """w, if this is `w.float() + 1`, as in Gemma."""
    if not _is(weight, aten.add.Tensor) or weight.args[1] != 1 or weight.kwargs:
        return None
    widened = weight.args[0]
    is_widened = _is(widened, torch.ops.prims.convert_element_type.default)
    return widened.args[0] if is_widened and widened.args[1] == torch.float32 else None


def _with_residual(norm: Norm) -> Norm:
    """Many models add the residual themselves, just before the norm."""
    if not _is(norm.x, aten.add.Tensor) or norm.x.kwargs or not _value(norm.x).is_contiguous():
        return norm
    forms = {
        (str(_value(part).shape), _value(part).dtype) if isinstance(part, Node) else None
        for part in (norm.x, *norm.x.args)
    }
    x, residual = norm.x.args
    return norm._replace(x=x, residual=residual, sums=norm.x) if len(forms) == 1 else norm


def _take_norm(normed: Node, norm: Norm) -> None:
    """The first reader adds the residual, and any others take the sums from it."""
    x, residual, norm_weight = norm.x, norm.residual, _less_one(norm.weight) or norm.weight
    floats, vector = _value(x), _value(norm_weight)
    if {_value(each).dtype for each in (norm_weight, residual or x)} != {floats.dtype}:
        return
    if vector.stride() != (1,) or len(vector) != floats.shape[-1] or not 0 <= norm.eps <= 1:
        return
    adds_one = norm_weight is not norm.weight
    for reader in sorted(normed.users):
        _, cache, weight, prologue, epilogue = named_arguments(reader.args)
        prologue = Prologue(norm_weight, norm.eps, adds_one, residual, prologue.constant_weights)
        call = operator_call(x, cache, weight, prologue, epilogue)
        if residual is None:
            y = _add(reader, *call, _value(reader))
        else:
            both = _add(reader, *call, (_value(reader), floats.new_empty(floats.shape)))
            y, x = (_add(both, getitem, (both, at), _value(both)[at]) for at in (0, 1))
            residual = None
            if norm.sums:
                norm.sums.replace_all_uses_with(x)
        reader.replace_all_uses_with(y)
