"""Reading and adding the nodes of a graph."""

from collections.abc import Iterable
from operator import getitem
from typing import Any

import torch
from torch.fx import Graph, Node, map_arg

from lttune.torch.linear import LINEAR, operator_call

aten = torch.ops.aten
CAST = torch.ops.prims.convert_element_type.default


def value(node: Node) -> Any:
    """The fake tensor that stands for its result."""
    return node.meta["val"]


def sizes(node: Node) -> tuple[str, ...]:
    """In words, as comparing sizes that vary would make the compiled code depend on the answer."""
    return tuple(map(str, value(node).shape))


def is_call(node: Any, *targets: Any) -> bool:
    return isinstance(node, Node) and node.target in targets


def linears(graph: Graph) -> list[Node]:
    """The calls of our operator that return nothing but their product."""
    return list(graph.find_nodes(op="call_function", target=LINEAR))


def sole_reader(node: Node) -> Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def keeps_rows(node: Any) -> bool:
    """Whether it is a reshape that leaves the last dimension as it is."""
    is_reshape = is_call(node, aten.reshape.default, aten.view.default)
    return is_reshape and sizes(node)[-1:] == sizes(node.args[0])[-1:]


def sources(given: Iterable[Any]) -> set[Node]:
    """The nodes among these, and all that they are computed from."""
    found, waiting = set(), [node for node in given if isinstance(node, Node)]
    while waiting:
        if (node := waiting.pop()) not in found:
            found.add(node)
            waiting += node.all_input_nodes
    return found


def add(after: Node, target: Any, arguments: tuple[Any, ...]) -> Node:
    with after.graph.inserting_after(after):
        node = after.graph.call_function(target, arguments)
    values = map_arg(arguments, value)
    with torch._guards.detect_fake_mode(values):
        node.meta["val"] = target(*values)
    return node


def add_linear(after: Node, *named: Any) -> list[Node]:
    """A call of our operator, from `named_arguments`. Returns a node for each of its results."""
    call = add(after, *operator_call(*named))
    if call.target is LINEAR:
        return [call]
    return [add(call, getitem, (call, at)) for at in range(len(value(call)))]


def add_reshape(y: Node, like: Node) -> Node:
    """To the leading dimensions that the reshape `like` gives."""
    return add(y, aten.reshape.default, (y, [*like.args[1][:-1], int(value(y).shape[-1])]))
