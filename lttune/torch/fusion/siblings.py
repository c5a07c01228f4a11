"""Finding, in the source of a `forward`, the layers that are sure to read the same tensor.

Calls join only within a run of straight-line code in which nothing can change that tensor or skip
a call. Whatever is not known to be harmless ends the run.
"""

import ast
from dataclasses import dataclass, field
from typing import NamedTuple

# Tensor methods that write to nothing.
_PURE_METHODS = {"view", "reshape", "transpose", "permute", "contiguous", "size", "unflatten"}
_PURE_METHODS |= {"chunk", "split", "squeeze", "unsqueeze", "to", "float", "sigmoid"}
_TORCH_MODULES = ("torch", "F", "nn.functional", "torch.nn.functional")
# Expressions that evaluate each of their parts, once, and from left to right.
_STRAIGHT_NODES = (
    *(ast.Attribute, ast.BinOp, ast.Call, ast.Constant, ast.keyword, ast.List, ast.Name),
    *(ast.Slice, ast.Starred, ast.Subscript, ast.Tuple, ast.UnaryOp),
)


class Child(NamedTuple):
    """What the search needs to know of a module's child."""

    name: str
    kind: int | None  # int8 layers of one kind can share a GEMM. Other modules have none.
    is_activation: bool
    # These are set only where glue is asked for.
    gate: str = ""  # The one that an activation is.
    is_norm: bool = False
    normed_parameter: str = ""  # One that it only hands to its joined layers.


def child_called(node: ast.AST) -> str | None:
    """The name in `self.name(...)`."""
    match node:
        case ast.Call(func=ast.Attribute(value=ast.Name(id="self"), attr=name)):
            return name
    return None


def _parts(node: ast.AST) -> list[ast.AST]:
    """In the order of their evaluation."""
    return [part for part in ast.iter_child_nodes(node) if isinstance(part, ast.expr | ast.keyword)]


@dataclass
class _Run:
    """Calls of siblings on the variable `x`, in their order."""

    x: str = ""
    kind: int | None = None
    calls: list[ast.Call] = field(default_factory=list)
    fresh: set[str] = field(default_factory=set)

    def is_fresh(self, node: ast.AST) -> bool:
        """Whether a value comes from the siblings' outputs, and so shares no memory with `x`."""
        match node:
            case ast.Name(id=name):
                return name in self.fresh
            case ast.Call(func=ast.Attribute(value=tensor, attr=name)) if name in _PURE_METHODS:
                return self.is_fresh(tensor)
            case ast.Call():
                return node in self.calls or all(map(self.is_fresh, _parts(node)[1:]))
            case ast.BinOp(left=ast.Call() as call) if self.is_fresh(call):
                return True
        return all(map(self.is_fresh, _parts(node)))


class _Search:
    def __init__(self, children: tuple[Child, ...]) -> None:
        self.kinds = {child.name: child.kind for child in children}
        self.runs = [_Run()]

    def block(self, statements: list[ast.stmt]) -> None:
        self.end_run()
        for statement in statements:
            match statement:
                case (
                    ast.Assign(targets=[target], value=value)
                    | ast.AnnAssign(target=target, value=ast.expr() as value)
                ):
                    self.evaluate(value)
                    self.assign(target, self.runs[-1].is_fresh(value))
                case ast.Return(value=ast.expr() as value) | ast.Expr(value=value):
                    self.evaluate(value)
                case ast.If() | ast.For() | ast.While() | ast.With():
                    self.block(statement.body)
                    self.block(getattr(statement, "orelse", []))
                case _:
                    self.end_run()
        self.end_run()

    def end_run(self) -> None:
        self.runs.append(_Run())

    def assign(self, target: ast.expr, is_fresh: bool) -> None:
        run = self.runs[-1]
        match target:
            case ast.Tuple(elts=targets):
                for each in targets:
                    self.assign(each, is_fresh)
            case ast.Name(id=name) if name != run.x:
                run.fresh = run.fresh | {name} if is_fresh else run.fresh - {name}
            case _:
                self.end_run()

    def evaluate(self, node: ast.AST) -> None:
        if not isinstance(node, _STRAIGHT_NODES):
            return self.end_run()
        for part in _parts(node):
            self.evaluate(part)
        run, name = self.runs[-1], child_called(node)
        match node:
            case ast.Call(args=[ast.Name(id=x)], keywords=[]) if name and self.kinds.get(name):
                kind = self.kinds[name]
                if (run.x, run.kind) != (x, kind) or name in map(child_called, run.calls):
                    self.runs.append(_Run(x, kind))
                self.runs[-1].calls.append(node)
            case ast.Call() if not self.is_harmless(node):
                self.end_run()
        return None

    def is_harmless(self, call: ast.Call) -> bool:
        """A method that only reads, or a child or a PyTorch function that is not given `x`."""
        if not isinstance(call.func, ast.Attribute):
            return False
        owner = ast.unparse(call.func.value)
        if child_called(call) in self.kinds or owner in _TORCH_MODULES:
            return all(map(self.runs[-1].is_fresh, _parts(call)[1:]))
        return owner != "self" and call.func.attr in _PURE_METHODS


def find(function: ast.FunctionDef, children: tuple[Child, ...]) -> list[list[ast.Call]]:
    """Groups of calls that can be made as one. A layer is in one group, though perhaps in several
    branches of the code."""
    search = _Search(children)
    search.block(function.body)
    groups: list[list[ast.Call]] = []
    partners: dict[str | None, list[str | None]] = {}
    for run in sorted(search.runs, key=lambda run: -len(run.calls)):
        names = list(map(child_called, run.calls))
        if len(names) > 1 and all(partners.get(name, names) == names for name in names):
            partners |= dict.fromkeys(names, names)
            groups.append(run.calls)
    return groups
