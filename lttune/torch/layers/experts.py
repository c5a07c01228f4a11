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
from lttune.torch.layers.module import INT8_WEIGHTS, Int8Module, parameters_of
from lttune.torch.operators import is_traced, needs_gradient, operator
from lttune.torch.weight import Int8Weight, wrap

STACKS = ("gate_up_proj", "down_proj")  # Each is [experts, N, K].
# What transformers notes on a module of experts, and the values that we can run.
_LAYOUT = {"has_gate": True, "has_bias": False, "is_transposed": False}
_LATER_LAYOUT = {
    "is_concatenated": True,
    "has_post_expert_norm": False,
    "_is_expert_parallel": False,
}


def are_experts(module: nn.Module) -> bool:
    """Whether these are transformers' experts, and compute down(activation(gate(x)) * up(x))."""
    notes = _LATER_LAYOUT | vars(module)
    if any(notes.get(name) is not value for name, value in (_LAYOUT | _LATER_LAYOUT).items()):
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
        given = hidden_states, top_k_index, top_k_weights
        up, down = map(parameters_of(self).get, STACKS)
        is_trained = torch.is_grad_enabled() and needs_gradient(*self._parameters.values())
        if is_trained or not all(
            isinstance(w, INT8_WEIGHTS) and w.order == "nk" for w in (up, down)
        ):
            return _in_floats(*given, self.gate_up_proj, self.down_proj, self.gate)
        stacks = up.qdata, up.scale, up.rotation, down.qdata, down.scale, down.rotation
        if needs_gradient(hidden_states, top_k_weights):
            return _WithGradient.apply(*given, *stacks, self.gate, self.cache)
        return (_op if is_traced(hidden_states) else _run)(*given, *stacks, self.gate, self.cache)

    def extra_repr(self) -> str:
        count, hidden, inner = self.down_proj.shape
        return f"{count} experts, hidden={hidden}, inner={inner}, gate={self.gate}"


def _in_floats(
    x: Tensor, chosen: Tensor, weights: Tensor, up: Tensor, down: Tensor, gate: str
) -> Tensor:
    y = torch.zeros_like(x)
    for expert in range(len(up)):
        tokens, choices = (chosen == expert).nonzero(as_tuple=True)
        inner = plain.gated(x[tokens] @ up[expert].T, gate)
        y = y.index_add(
            0, tokens, (inner @ down[expert].T * weights[tokens, choices, None]).to(y.dtype)
        )
    return y


def _run(x: Tensor, chosen: Tensor, weights: Tensor, *rest: Any) -> Tensor:
    up, down, gate, cache = _parts(*rest)
    if x.is_cpu and down.w.is_cpu:
        inner = plain.experts(x, chosen, up, gate)
        return plain.sum_choices(plain.experts(inner, chosen, down, ""), weights)
    routing, rows = Routing(chosen, len(down.w)), caches.rows_of(cache)
    for stack, its_gate in (up, gate), (down, ""):
        values, x_scale = quantize(x.contiguous(), rotate=stack.rotation)
        scales = {"w_scale": stack.w_scale, "x_scale": x_scale}
        x = gather_gemm_scatter(
            values, stack.w, routing, **scales, gate=its_gate, out_dtype=x.dtype, cache=rows
        )
    return sum_choices(x, weights)


def _parts(*rest: Any) -> tuple[Weight, Weight, str, str]:
    up, down = (Weight(w, scale, rotation=rotation) for w, scale, rotation in (rest[:3], rest[3:6]))
    return up, down, rest[6], rest[7]


def _gradients(of_y: Tensor, x: Tensor, chosen: Tensor, weights: Tensor, *rest: Any) -> Any:
    *stacks, gate, _ = _parts(*rest)
    up, down = (wrap(stack, x.dtype) for stack in stacks)
    return torch.func.vjp(lambda x, w: _in_floats(x, chosen, w, up, down, gate), x, weights)[1](
        of_y
    )


class _WithGradient(torch.autograd.Function):  # type: ignore[misc]
    """The gradient is that of the float experts with the dequantised weights."""

    @staticmethod
    def forward(context: Any, *given: Any) -> Tensor:
        context.given = given
        return _op(*given)

    @staticmethod
    def backward(context: Any, of_y: Tensor) -> tuple[Tensor | None, ...]:
        of_x, of_weights = _gradients_op(of_y, *context.given)
        return of_x, None, of_weights, *[None] * 8


_ARGUMENTS = (
    "Tensor x, Tensor chosen, Tensor weights, Tensor up, Tensor up_scale, int up_rotation, "
    "Tensor down, Tensor down_scale, int down_rotation, str gate, str cache"
)
_op = operator(
    "int8_experts", _run, lambda x, *_: x.new_empty(x.shape), f"({_ARGUMENTS}) -> Tensor"
)
_gradients_op = operator(
    "int8_experts_gradients",
    _gradients,
    lambda _, x, __, weights, *rest: (x.new_empty(x.shape), weights.new_empty(weights.shape)),
    f"(Tensor of_y, {_ARGUMENTS}) -> (Tensor, Tensor)",
)
