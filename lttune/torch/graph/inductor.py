"""The pass, and its place in Inductor. It needs PyTorch 2.11 or later."""

from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

from torch._inductor import pattern_matcher
from torch._inductor.codegen import common
from torch._inductor.custom_graph_pass import CustomGraphModulePass, get_hash_for_files
from torch.fx import Graph, GraphModule, Node

from lttune.core.layer import FIELDS
from lttune.torch.graph import direct, epilogues, norms, prologues
from lttune.torch.graph.nodes import keeps_rows, linears

_IS_FUSED = "lttune_is_fused"


def fuse(graph: Graph, norm_of: Callable[[Node], norms.Norm | None]) -> None:
    """`norm_of` gives the norm whose result a node is.

    A graph is fused once: the passes that vLLM runs after its call leave no safe way to prune it.
    """
    if not linears(graph) or graph.owning_module.meta.get(_IS_FUSED):
        return
    graph.owning_module.meta[_IS_FUSED] = True

    def look_past_reshape(node: Node) -> None:
        if keeps_rows(x := node.args[0]) and norm_of(x.args[0]):
            prologues.reshape_afterwards(node)

    def take_input(node: Node) -> None:
        if node.users:  # Or else it has been replaced, with a sibling.
            prologues.take_input(x := node.args[0], norm_of(x))

    for step in epilogues.take_gate, epilogues.take_activation, look_past_reshape, take_input:
        for node in linears(graph):
            step(node)
        pattern_matcher.stable_topological_sort(graph)
        graph.eliminate_dead_code()


def digest() -> str:
    """Of all that decides what a graph is compiled to. Compiled code is cached under it."""
    files = tuple(sorted(map(str, Path(__file__).parent.glob("*.py"))))
    return str(get_hash_for_files(files, str(FIELDS)).hex())


class _Pass(CustomGraphModulePass):  # type: ignore[misc]  # PyTorch is untyped here.
    """Inductor has room for one pass on each kind of device, so this runs the `earlier` one too."""

    def __init__(self, earlier: Any) -> None:
        self._earlier = earlier

    def __call__(self, module: GraphModule) -> None:
        if self._earlier:
            self._earlier(module)
        fuse(module.graph, norms.norm_of)

    def uuid(self) -> Any:
        earlier = self._earlier.uuid() if self._earlier else ""
        return None if earlier is None else (digest(), earlier)


@cache
def install() -> None:
    """Graphs without our operators stay as they are."""
    direct.call_directly()
    common.init_backend_registration()
    for device in "cuda", "cpu":
        common.custom_backend_passes[device] = _Pass(common.custom_backend_passes.get(device))
