"""Inductor's passes, ours among them, without its slow making of code."""

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.fx_passes.joint_graph import joint_graph_passes
from torch._inductor.fx_passes.post_grad import post_grad_passes, view_to_reshape
from torch._inductor.virtualized import V

from lttune.torch.linear import LINEAR, LINEAR_AND_MORE, named_arguments


def _words(node):
    *_, first, last = named_arguments(node.args)
    parts = {
        "add": first.residual,
        "layernorm" if first.norm_centers else "norm": first.norm_weight,
        "kept": first.keeps_norm,
        "gives": first.keeps_quantized,
        "takes": first.quantized,
        last.gate: last.gate,
        last.activation: last.activation,
    }
    return "+".join(word for word, is_there in parts.items() if is_there)


def calls_in(graph):
    """What each call of ours has taken in."""
    return [_words(node) for node in graph.nodes if node.target in (LINEAR, LINEAR_AND_MORE)]


def compiled(function, *args, dynamic=None, **kwargs):
    """Its result, and its calls."""
    calls = []

    def run_passes(module, inputs):
        with V.set_fake_mode(torch._guards.detect_fake_mode(inputs)):
            joint_graph_passes(module)
            view_to_reshape(module)
            post_grad_passes(module, is_inference=True)
        calls.extend(calls_in(module.graph))
        return module

    torch.compiler.reset()
    backend = aot_autograd(fw_compiler=run_passes, decompositions=select_decomp_table())
    run = torch.compile(function, backend=backend, fullgraph=True, dynamic=dynamic)
    return run(*args, **kwargs), calls
