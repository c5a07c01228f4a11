"""Finding a norm among the small operators that PyTorch has taken it apart into."""

from operator import getitem
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from lttune.torch.graph.nodes import CAST, aten, is_call, sizes, value

_ADD, _MUL = (aten.add.Tensor, aten.add.Scalar), (aten.mul.Tensor,)


class Norm(NamedTuple):
    """An RMSNorm or, if it `centers`, a LayerNorm: of x, or of its sum with a residual."""

    x: Node
    weight: Node
    eps: float
    residual: Node | None = None
    sums: Node | None = None  # If anything reads them.
    centers: bool = False
    bias: Node | None = None
    is_sole_reader: bool = False  # Of x.


def widened_from(node: Any) -> Any:
    """What the node holds in float32, or else the node itself."""
    is_widened = is_call(node, CAST) and node.args[1] == torch.float32
    return node.args[0] if is_widened and value(node.args[0]).is_floating_point() else node


def _operands(node: Any, *targets: Any) -> list[tuple[Any, ...]]:
    """Those of a sum or a product, in both orders."""
    return [node.args, node.args[::-1]] if is_call(node, *targets) and not node.kwargs else []


def less_one(weight: Node) -> Node | None:
    """w, if this is `1 + w`, as in Gemma and in diffusion models."""
    found = (part for part, one in _operands(weight, *_ADD) if one == 1)
    return next(map(widened_from, found), None)


def _is_over_rows(reduction: Node, *rest: Any, **options: Any) -> bool:
    x, *given = reduction.args
    axes = [-1], [value(x).dim() - 1]
    return any(given == [each, *rest] for each in axes) and reduction.kwargs == options


def _statistic(node: Any, place: int) -> Node | None:
    """The `var_mean` of rows whose variance (0) or mean (1) this is."""
    if is_call(node, getitem) and node.args[1] == place:
        both = node.args[0]
        if is_call(both, aten.var_mean.correction):
            return both if _is_over_rows(both, correction=0, keepdim=True) else None
    return None


def _unweighted(product: Any, weight: Node) -> Norm | None:
    """From `rows * rsqrt(spread + eps)`."""
    for rows, factor in _operands(product, *_MUL):
        root = factor.args[0] if is_call(factor, aten.rsqrt.default) else None
        for spread, eps in _operands(root, *_ADD):
            if not isinstance(eps, int | float):
                continue
            if (reader := _statistic(spread, 0)) and is_call(rows, aten.sub.Tensor):
                x, own = rows.args[0], {rows}
                is_norm = not rows.kwargs and _statistic(rows.args[1], 1) is reader
            elif is_call(spread, aten.mean.dim) and _is_over_rows(spread, True):
                x, own, reader = rows, {product}, spread.args[0]
                is_norm = is_call(reader, aten.pow.Tensor_Scalar) and reader.args[1] == 2
            else:
                continue
            if is_norm and (source := widened_from(x)) is widened_from(reader.args[0]):
                is_sole = set(source.users) <= {*own, reader, x, reader.args[0]}
                return Norm(source, weight, eps, centers=x is not rows, is_sole_reader=is_sole)
    return None


def norm_of(result: Node) -> Norm | None:
    """From `norm * weight + bias`. Each step may be rounded to the result's dtype, or not."""

    def uncast(node: Any) -> Any:
        while is_call(node, CAST) and node.args[1] in (torch.float32, value(result).dtype):
            node = node.args[0]
        return node

    for weighted, bias in _operands(uncast(result), *_ADD) or [(result, None)]:
        for product, weight in _operands(uncast(weighted), *_MUL):
            if (norm := _unweighted(uncast(product), weight)) and sizes(norm.x) == sizes(result):
                return norm._replace(bias=bias)
    return None
