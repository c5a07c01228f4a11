"""The int8 layer that takes the place of transformers' stacked experts."""

from typing import Any

import torch
from torch import Tensor, nn

from lttune.core.layer import Weight
from lttune.runtime import caches
from lttune.runtime.calls import gather_gemm_scatter
from lttune.runtime.glue import quantize, sum_choices
from lttune.runtime.rules import Routing
from lttune.torch import plain
from lttune.torch.layers import stock
from lttune.torch.layers.module import Int8Module, parameters_of
from lttune.torch.operators import is_traced, needs_gradient, operator
from lttune.torch.weight import Int8Weight, held, wrap

STACKS = ("gate_up_proj", "down_proj")  # Each is [experts, N, K].
# What transformers notes on a module of experts, and the values that we can run.
_LAYOUT = {"has_gate": True, "has_bias": False, "is_transposed": False}
_LATER = {"is_concatenated": True, "has_post_expert_norm": False, "_is_expert_parallel": False}


def are_experts(module: nn.Module) -> bool:
    """Whether these are transformers' experts, and compute down(activation(gate(x)) * up(x))."""
    notes = _LATER | vars(module)
    if any(notes.get(name) is not value for name, value in (_LAYOUT | _LATER).items()):
        return False
    is_usual = getattr(module._apply_gate, "__name__", "") == "_default_apply_gate"
    has_gate = stock.gate_of(getattr(module, "act_fn", None))
    return bool(is_usual and has_gate and stock.stock_name(type(module)))


class Int8Experts(Int8Module):
    """Each token goes through the experts that it chose, and their results are weighted and added.

    Activations get a dynamic scale for each row, before each of the two projections.
    """

    def __init__(self, old: nn.Module, gate_up_proj: Int8Weight, down_proj: Int8Weight) -> None:
        super().__init__()
        self.gate, self.num_experts = stock.gate_of(old.act_fn), len(down_proj)
        self.top_k = getattr(old.config, "num_experts_per_tok", None) or 1
        self.gate_up_proj, self.down_proj = gate_up_proj, down_proj

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        given, stacks = (hidden_states, top_k_index, top_k_weights), parameters_of(self)
        are_int8 = all(getattr(stacks.get(name), "order", "") == "nk" for name in STACKS)
        if not are_int8 or (torch.is_grad_enabled() and needs_gradient(*self.parameters())):
            return _in_floats(*given, self.gate_up_proj, self.down_proj, self.gate)
        up, down = (held(stacks[name]) for name in STACKS)
        arrays = [up.w, down.w], [up.w_scale, down.w_scale], [up.rotation, down.rotation]
        is_seen = is_traced(hidden_states) or needs_gradient(hidden_states, top_k_weights)
        return (_op if is_seen else _run)(*given, *arrays, self.gate, self.cache)

    def extra_repr(self) -> str:
        count, hidden, inner = self.down_proj.shape
        return f"{count} experts, hidden={hidden}, inner={inner}, gate={self.gate}"


def _in_floats(x: Tensor, chosen: Tensor, weights: Tensor, up: Any, down: Any, gate: str) -> Tensor:
    y = torch.zeros_like(x)
    for expert in range(len(up)):
        tokens, choices = (chosen == expert).nonzero(as_tuple=True)
        own = plain.gated(x[tokens] @ up[expert].T, gate) @ down[expert].T
        y = y.index_add(0, tokens, (own * weights[tokens, choices, None]).to(y.dtype))
    return y


def _stacks(*arrays: Any) -> list[Weight]:
    return [Weight(w, scale, rotation=rotation) for w, scale, rotation in zip(*arrays, strict=True)]


def _run(x: Tensor, chosen: Tensor, weights: Tensor, *rest: Any) -> Tensor:
    up, down = _stacks(*rest[:3])
    return run_experts(x, chosen, weights, up, down, *rest[3:])


def run_experts(
    x: Tensor, chosen: Tensor, weights: Tensor, up: Weight, down: Weight, gate: str, cache: str
) -> Tensor:
    """A choice of an expert that does not exist adds nothing."""
    if x.is_cpu and down.w.is_cpu:
        inner = plain.experts(x, chosen, up, gate)
        return plain.sum_choices(plain.experts(inner, chosen, down, ""), weights)
    routing, rows = Routing(chosen, len(down.w)), caches.rows_of(cache)
    for stack, its_gate in (up, gate), (down, ""):
        values, x_scale = quantize(x.contiguous(), rotate=stack.rotation)
        terms = {"w_scale": stack.w_scale, "x_scale": x_scale, "gate": its_gate}
        x = gather_gemm_scatter(values, stack.w, routing, **terms, out_dtype=x.dtype, cache=rows)
    return sum_choices(x, weights)


def _gradients(x: Tensor, chosen: Tensor, weights: Tensor, *rest: Any) -> Any:
    (up, down), (gate, _, of_y) = (wrap(stack, x.dtype) for stack in _stacks(*rest[:3])), rest[3:]
    _, pull = torch.func.vjp(lambda x, w: _in_floats(x, chosen, w, up, down, gate), x, weights)
    return pull(of_y)


def _backward(ctx: Any, of_y: Tensor) -> tuple[Any, ...]:
    of_x, of_weights = _gradients_op(*ctx.given, of_y)
    return of_x, None, of_weights, [None] * 2, [None] * 2, None, None, None


_SCHEMA = "(Tensor x, Tensor chosen, Tensor weights, Tensor[] w, Tensor[] w_scale, int[] rotation"
_SCHEMA += ", str gate, str cache"
_op = operator("int8_experts", _run, lambda x, *_: x.new_empty(x.shape), f"{_SCHEMA}) -> Tensor")
# An operator too, as no tracer can follow which tokens chose an expert.
_gradients_op = operator(
    "int8_experts_gradients",
    _gradients,
    lambda x, _, weights, *__: (x.new_empty(x.shape), weights.new_empty(weights.shape)),
    f"{_SCHEMA}, Tensor of_y) -> (Tensor, Tensor)",
)
torch.library.register_autograd(
    _op, _backward, setup_context=lambda ctx, inputs, output: setattr(ctx, "given", inputs)
)
