"""Making a `forward` call its siblings as one. In effect,

    q = self.q(x)
    k = self.k(x)

becomes

    q = joined[0].contiguous() if (joined := self._joins[0](self, x)) else self.q(x)
    k = joined[1].contiguous() if joined else self.k(x)

The outputs wait in a local variable, so no other call or thread can see them, they are freed with
the frame, and a compiler finds ordinary code. A gate or a norm that glue.py finds is likewise
offered to the owner first, and runs as it was written if that declines.
"""

import ast
import gc
import inspect
import linecache
from collections.abc import Iterator
from functools import cache, update_wrapper
from types import CellType, CodeType, FunctionType
from typing import Any, NamedTuple

from lttune.torch.fusion import glue, siblings
from lttune.torch.fusion.siblings import Child, child_called


class Rewritten(NamedTuple):
    forward: Any
    groups: tuple[tuple[str, ...], ...]  # The names of the layers behind each of `self._joins`.
    normed_parameter: str


@cache
def rewritten(forward: Any, children: tuple[Child, ...]) -> Rewritten | None:
    """None if there is nothing to join, or no source to show that there is."""
    if not inspect.isfunction(forward):
        return None
    if hasattr(forward, "__wrapped__"):
        return _rewrapped(forward, children)
    code = forward.__code__
    layers = [child for child in children if child.kind and child.name in code.co_names]
    has_norms = any(child.is_norm for child in children)
    if (len(layers) < 2 and not has_norms) or code.co_varnames[:1] != ("self",):
        return None
    try:
        tree = ast.parse("".join(linecache.getlines(code.co_filename, forward.__globals__)))
        # The file may have been edited since it was imported.
        if _compiled(tree, code) != code:
            return None
    except SyntaxError:
        return None
    functions = (node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef))
    function = next((f for f in functions if _first_line(f) == code.co_firstlineno), None)
    if not function:
        return None
    found, norms = siblings.find(function, children), list(glue.handed_norms(function, children))
    if not found and not norms:
        return None
    parameter = glue.normed_parameter(function, found)
    groups = _join_calls(function, found, children)
    for statement, call, child in norms:
        offer = f"self._normed({child_called(call)!r}, {child!r}, {ast.unparse(call.args[0])})"
        statement.value = _parsed(offer, call)
    joined = _compiled(ast.fix_missing_locations(tree), code)
    assert joined
    return Rewritten(_copied(forward, joined, forward.__closure__), groups, parameter)


def _rewrapped(wrapper: Any, children: tuple[Child, ...]) -> Rewritten | None:
    """A decorator's wrapper holds its function in a closure. Give a copy the rewritten one."""
    inner, cells = wrapper.__wrapped__, wrapper.__closure__ or ()
    holders = [any(held is inner for held in gc.get_referents(cell)) for cell in cells]
    if not any(holders) or not (found := rewritten(inner, children)):
        return None
    closure = (CellType(found.forward) if h else c for c, h in zip(cells, holders, strict=True))
    return found._replace(forward=_copied(wrapper, wrapper.__code__, tuple(closure)))


def _copied(function: Any, code: CodeType, closure: tuple[CellType, ...] | None) -> Any:
    result = FunctionType(code, function.__globals__, None, function.__defaults__, closure)
    result.__kwdefaults__ = function.__kwdefaults__
    return update_wrapper(result, function)


def _first_line(function: ast.FunctionDef) -> int:
    return min([function.lineno, *(decorator.lineno for decorator in function.decorator_list)])


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _compiled(tree: ast.Module, like: CodeType) -> CodeType | None:
    """The whole file is compiled, though not run, so that `super()` and closures keep working."""
    codes = _nested(compile(tree, like.co_filename, "exec", dont_inherit=True))
    place = like.co_qualname, like.co_firstlineno
    return next((code for code in codes if (code.co_qualname, code.co_firstlineno) == place), None)


def _parsed(source: str, place: ast.AST) -> ast.expr:
    expression = ast.parse(source, mode="eval").body
    for node in ast.walk(expression):
        ast.copy_location(node, place)
    return expression


def _join_calls(
    function: ast.FunctionDef, found: list[list[ast.Call]], children: tuple[Child, ...]
) -> tuple[tuple[str, ...], ...]:
    activations = {child.name for child in children if child.is_activation}
    parents = {child: node for node in ast.walk(function) for child in ast.iter_child_nodes(node)}
    groups: list[tuple[str, ...]] = []
    replacements: dict[ast.AST, ast.expr] = {}
    for calls in found:
        names = tuple(str(child_called(call)) for call in calls)
        groups += [] if names in groups else [names]
        index, x = groups.index(names), ast.unparse(calls[0].args[0])
        if gated := glue.gated_product(calls, parents, children):
            product, activation = gated
            offer = (
                f"(_gated := self._gated({index}, {activation.name!r}, {activation.gate!r}, {x}))"
            )
            replacements[product] = _parsed(
                f"_gated if {offer} is not None else {ast.unparse(product)}", product
            )
            continue
        for place, call in enumerate(calls):
            joined = f"_joined_{index}"
            test = joined if place else f"({joined} := self._joins[{index}](self, {x}))"
            copy = "" if _lets_strides_be(call, parents, activations) else ".contiguous()"
            source = f"{joined}[{place}]{copy} if {test} else {ast.unparse(call)}"
            replacements[call] = _parsed(source, call)

    class Replacer(ast.NodeTransformer):
        def visit(self, node: ast.AST) -> ast.AST:
            return replacements.get(node) or self.generic_visit(node)

    Replacer().visit(function)
    return tuple(groups)


def _lets_strides_be(
    call: ast.Call, parents: dict[ast.AST, ast.AST], activations: set[str]
) -> bool:
    """Whether a slice of the joined output will do here, which saves a copy.

    It does as an operand of arithmetic or of an activation, and where `.view(...).transpose(...)`
    splits it into heads. That `view` is turned into `reshape`, which copies if it must.
    """
    user = parents[call]
    if isinstance(user, ast.BinOp):
        return isinstance(user.op, ast.Add | ast.Sub | ast.Mult | ast.Div)
    if isinstance(user, ast.Attribute) and user.attr in ("view", "reshape"):
        then = parents.get(parents[user])
        if isinstance(then, ast.Attribute) and then.attr == "transpose":
            user.attr = "reshape"
            return True
    # An activation may work in place, so its result must go straight into arithmetic too.
    return child_called(user) in activations and isinstance(parents[user], ast.BinOp)
