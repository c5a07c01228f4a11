"""Taking what precedes our linear operators into one quantising kernel."""

from typing import Any

import torch
from torch.fx import Node

from lttune.core.layer import NO_PROLOGUE, Prologue, layer_norm_shapes
from lttune.torch.graph.nodes import (
    CAST,
    add,
    add_linear,
    add_reshape,
    aten,
    is_call,
    sizes,
    sole_reader,
    sources,
    value,
)
from lttune.torch.graph.norms import Norm, less_one, widened_from
from lttune.torch.linear import LINEAR, named_arguments


def reshape_afterwards(node: Node) -> None:
    """Our operator takes any leading dimensions, so it can read what lies before a reshape."""
    reshape, *rest = named_arguments(node.args)
    node.replace_all_uses_with(add_reshape(add_linear(node, reshape.args[0], *rest)[0], reshape))


def _reads_by_token(node: Node, x: Node) -> bool:
    """Whether it is our operator, which does nothing to x yet but give each token a scale."""
    if not is_call(node, LINEAR):
        return False
    own_x, _, weight, prologue, _ = named_arguments(node.args)
    is_by_token = weight.x_scale is None and not weight.per_tensor
    return own_x is x and is_by_token and prologue.only_quantizes


def _may_share(first: Node, other: Node) -> bool:
    """The other's GEMM fetches its weights early, so the graph must not be computing them."""
    weights = [named_arguments(node.args)[2] for node in (first, other)]
    forms = {(value(w.w).dtype, w.rotation, w.w_sums is None) for w in weights}
    is_stored = weights[1].w.op in ("placeholder", "get_attr")
    return is_stored and len(forms) == 1 and value(weights[0].w).dtype == torch.int8


def _has_adjacent_values(node: Node) -> bool:
    return str(value(node).stride()[-1:]) == "(1,)"


def _is_vector(given: Any, norm: Norm) -> bool:
    """One for all tokens or, in a LayerNorm, one for each sample."""
    if not isinstance(given, Node) or not value(given).is_floating_point():
        return False
    x = sizes(norm.x)
    allowed = layer_norm_shapes(x) if norm.centers and x[:-1] else [x[-1:]]
    return sizes(given) in [tuple(map(str, each)) for each in allowed] and _has_adjacent_values(
        given
    )


def _fits(norm: Norm, normed: Node, is_kept: bool) -> bool:
    """Whether the quantising kernel can compute it."""
    dtype, weight = value(normed).dtype, widened_from(less_one(norm.weight) or norm.weight)
    if {value(each).dtype for each in (norm.x, norm.residual or norm.x)} != {dtype}:
        return False
    if is_kept and (norm.sums or not value(normed).is_contiguous()):
        return False
    if not (_is_vector(weight, norm) and _has_adjacent_values(norm.x) and 0 <= norm.eps <= 1):
        return False
    if norm.centers:
        return norm.bias is None or _is_vector(norm.bias, norm)
    return norm.bias is None and value(weight).dtype == dtype


def _with_residual(norm: Norm, is_kept: bool) -> Norm:
    """Many models add the residual themselves, just before the norm."""
    sums = norm.x
    if norm.residual or not is_call(sums, aten.add.Tensor) or sums.kwargs:
        return norm
    if (is_kept and not norm.is_sole_reader) or not value(sums).is_contiguous():
        return norm
    form = sizes(sums), value(sums).dtype
    for part in sums.args:
        if not isinstance(part, Node) or (sizes(part), value(part).dtype) != form:
            return norm
        # Inductor joins such an operator to the sum, and so moves fewer bytes than we would.
        if sole_reader(part) and torch.Tag.pointwise in getattr(part.target, "tags", ()):
            return norm
    return norm._replace(x=sums.args[0], residual=sums.args[1], sums=None if is_kept else sums)


def _prologue_of(norm: Norm, is_kept: bool) -> Prologue:
    def vector(given: Node) -> Node:
        given, dtype = widened_from(given), value(norm.x).dtype
        return given if value(given).dtype == dtype else add(given, CAST, (given, dtype))

    weight = less_one(norm.weight)
    return Prologue(
        vector(weight or norm.weight),
        float(norm.eps),
        norm_adds_one=weight is not None,
        residual=norm.residual,
        keeps_norm=is_kept,
        norm_centers=norm.centers,
        norm_bias=norm.bias and vector(norm.bias),
    )


def _replace(node: Node, x: Node, prologue: Prologue) -> list[Node]:
    """Returns what the new call keeps."""
    _, cache, weight, old, epilogue = named_arguments(node.args)
    prologue = prologue._replace(constant_weights=old.constant_weights)
    y, *kept = add_linear(node, x, cache, weight, prologue, epilogue)
    node.replace_all_uses_with(y)
    node.graph.erase_node(node)
    return kept


def take_input(x: Node, norm: Norm | None) -> None:
    """The first of our operators that reads x quantises it for its siblings too.

    If x is a `norm`, that operator computes it, and keeps its floats for any other readers.
    """
    if not (readers := [node for node in sorted(x.users) if _reads_by_token(node, x)]):
        return
    first, siblings = readers[0], [node for node in readers[1:] if _may_share(readers[0], node)]
    is_kept, prologue, source = len(x.users) > 1 + len(siblings), NO_PROLOGUE, x
    # The first cannot compute what its own arguments are computed from.
    needed = sources([*first.args[1:], *((norm.weight, norm.bias) if norm else ())])
    if x in needed:
        return
    if norm and needed.isdisjoint([norm.x, norm.sums]) and _fits(norm, x, is_kept):
        norm = _with_residual(norm, is_kept)
        prologue, source = _prologue_of(norm, is_kept), norm.x
    elif not siblings:
        return
    kept = _replace(first, source, prologue._replace(keeps_quantized=bool(siblings)))
    if norm and prologue.returns_floats:
        source = kept[0]
        if floats := x if is_kept else norm.sums:
            floats.replace_all_uses_with(source)
    for sibling in siblings:
        _replace(sibling, source, Prologue(quantized=kept[-1]))
