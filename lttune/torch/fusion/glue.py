"""Finding, in the source of a `forward`, the norms and gates that can move into our kernels."""

import ast
import itertools
from collections.abc import Iterator
from typing import NamedTuple

from torch import Size, Tensor

from lttune.torch.fusion.siblings import Child, child_called


class Normed(NamedTuple):
    """Stands for the RMSNorm of x, on its way to joined layers that will compute it."""

    x: Tensor
    weight: Tensor
    eps: float

    @property
    def shape(self) -> Size:
        return self.x.shape


def _uses(node: ast.AST, name: str) -> list[ast.Name]:
    return [part for part in ast.walk(node) if isinstance(part, ast.Name) and part.id == name]


def gated_product(
    calls: list[ast.Call], parents: dict[ast.AST, ast.AST], children: tuple[Child, ...]
) -> tuple[ast.BinOp, Child] | None:
    """`self.activation(gate) * up`, if that is what becomes of two joined calls."""
    match calls, parents[calls[-1]]:
        case [gate, up], ast.BinOp(
            ast.Call(args=[inner], keywords=[]) as left, ast.Mult(), right
        ) as product if inner is gate and right is up:
            gates = (child for child in children if child.gate and child.name == child_called(left))
            return next(((product, child) for child in gates), None)
    return None


def normed_parameter(function: ast.FunctionDef, groups: list[list[ast.Call]]) -> str:
    """The first parameter, if nothing but its shape is read outside one group of joined calls."""
    if len(function.args.args) < 2:
        return ""
    name = function.args.args[1].arg
    shapes = (
        n.value for n in ast.walk(function) if isinstance(n, ast.Attribute) and n.attr == "shape"
    )
    others = set(_uses(function, name)).difference(shapes)
    return name if any(others == {call.args[0] for call in calls} for calls in groups) else ""


def handed_norms(
    function: ast.FunctionDef, children: tuple[Child, ...]
) -> Iterator[tuple[ast.Assign, ast.Call, str]]:
    """Each `h = self.norm(x)` whose result only a child sees, in `h = self.child(h, ...)`."""
    norms = {child.name for child in children if child.is_norm}
    parameters = {child.name: child.normed_parameter for child in children}
    for first, second in itertools.pairwise(function.body):
        match first, second:
            case (
                ast.Assign(
                    [ast.Name(id=name)], ast.Call(args=[ast.Name()], keywords=[]) as norm
                ) as statement,
                ast.Assign(
                    [ast.Name(id=again) | ast.Tuple([ast.Name(id=again), *_])], ast.Call() as call
                ),
            ) if name == again and child_called(norm) in norms:
                if parameter := parameters.get(child := str(child_called(call))):
                    given = call.args[:1] or [k.value for k in call.keywords if k.arg == parameter]
                    # Given x itself, the child could change it before the norm is computed.
                    sees_x = any(_uses(call, x) for x in {ast.unparse(norm.args[0])} - {name})
                    if _uses(call, name) == given and not sees_x:
                        yield statement, norm, child
