"""Our graph pass among vLLM's, where each RMSNorm is still a single node."""

from importlib.metadata import version
from operator import getitem
from typing import Any

import torch
import vllm.ir  # noqa: F401  # It defines the norms' operators.
from torch import nn
from torch.fx import Graph, Node
from vllm.compilation.passes.inductor_pass import InductorPass

from lttune.torch.graph import inductor, norms
from lttune.vllm.products import layers_of

_KEY = "post_grad_custom_post_pass"


def _norm_of(node: Node) -> norms.Norm | None:
    norm, sums, ops = node, None, torch.ops.vllm_ir
    if node.target is getitem and node.args[1] == 0:
        norm = node.args[0]
        sums = next((user for user in norm.users if user.args[1:] == (1,)), None)
    if norm.target not in (ops.rms_norm.default, ops.fused_add_rms_norm.default):
        return norms.norm_of(node)
    names = [argument.name for argument in norm.target._schema.arguments]
    given = dict(zip(names, norm.args, strict=False)) | dict(norm.kwargs)
    if given["weight"] is None or given.get("variance_size") is not None:
        return None
    return norms.Norm(given["x"], given["weight"], given["epsilon"], given.get("x_residual"), sums)


class FusionPass(InductorPass):  # type: ignore[misc]  # vLLM is untyped here.
    """vLLM has room for one pass of a user's, so this one runs the `earlier` one too."""

    def __init__(self, earlier: Any) -> None:
        self._earlier, self._layers = earlier, ""

    def __call__(self, found: Graph) -> None:
        if self._earlier:
            self._earlier(found)
        inductor.fuse(found, _norm_of)

    def describe(self, model: nn.Module) -> None:
        layers = layers_of(model).items()
        self._layers = str([(name, vars(layer).get("lttune_cache")) for name, layer in layers])

    def uuid(self) -> str:
        """vLLM keeps compiled models under this. One of other layers would misread our weights."""
        code = version("lttune"), inductor.digest(), _norm_of
        earlier = self._earlier.uuid() if self._earlier else ""
        return str(self.hash_source(*code, self._layers, str(earlier)))


def install(compilation_config: Any) -> FusionPass:
    """Before the model is built, which copies the settings."""
    inductor.install()
    settings = compilation_config.inductor_compile_config
    settings[_KEY] = added = FusionPass(settings.get(_KEY))
    return added
