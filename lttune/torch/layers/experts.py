"""The int8 layer that takes the place of transformers' stacked experts."""

import os
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from lttune.core.resources import FilePath
from lttune.core.scheme import Scheme
from lttune.errors import ArgumentError
from lttune.runtime import caches
from lttune.runtime.calls import gather_gemm_scatter
from lttune.runtime.glue import quantize, sum_choices
from lttune.runtime.rules import Routing
from lttune.torch import plain
from lttune.torch.layers import callers, recognizing, terms
from lttune.torch.operators import is_traced, operator

# Each is [experts, N, K]. With `_scale`, the name of its scales, which are [experts, N, 1].
STACKS = ("gate_up_proj", "down_proj")
# What transformers notes on a module of experts, and the values that we can run.
_LAYOUT = {"has_gate": True, "has_bias": False, "is_transposed": False}
_LATER_LAYOUT = {
    "is_concatenated": True,
    "has_post_expert_norm": False,
    "_is_expert_parallel": False,
}


def are_replaceable(module: nn.Module) -> bool:
    """Whether these are float experts that compute down(activation(gate(x)) * up(x)) alone."""
    notes = _LATER_LAYOUT | vars(module)
    if any(notes.get(name) is not value for name, value in (_LAYOUT | _LATER_LAYOUT).items()):
        return False
    is_usual = getattr(module._apply_gate, "__name__", "") == "_default_apply_gate"
    if not is_usual or module.state_dict().keys() != set(STACKS) or "forward" in vars(module):
        return False
    stacks = module._parameters.values()
    are_plain = all(type(stack) is nn.Parameter and terms.is_wide(stack) for stack in stacks)
    return are_plain and bool(recognizing.gate_of(getattr(module, "act_fn", None)))


def quantized(stack: Tensor, rotate: bool) -> tuple[Tensor, Tensor]:
    """One expert at a time, as a float32 copy of all of them may not fit."""
    weights, scales = zip(*(terms.quantized(expert, rotate) for expert in stack), strict=True)
    return torch.stack(weights), torch.stack(scales)[..., None]


class Int8Experts(nn.Module):  # type: ignore[misc]
    """Each token goes through the experts that it chose, and their results are weighted and added.

    Activations get a dynamic scale for each row, before each of the two projections.
    """

    cache: FilePath | None = None

    def __init__(self, old: nn.Module, rotate: bool) -> None:
        """`old` has stacks of floats, or of int8 beside their scales."""
        super().__init__()
        self.gate, self.rotate = recognizing.gate_of(old.act_fn), rotate
        self.top_k = getattr(old.config, "num_experts_per_tok", None) or 1
        for name in STACKS:
            weight = getattr(old, name).detach()
            if terms.is_wide(weight):
                weight, scale = quantized(weight, rotate)
            else:  # A checkpoint may have one scale for a whole gate, up or down.
                scale = getattr(old, f"{name}_scale").detach().float().view(len(weight), -1, 1)
                scale = scale.repeat_interleave(weight.shape[1] // scale.shape[1], 1)
            self.register_buffer(name, weight.contiguous())
            self.register_buffer(f"{name}_scale", scale)
        self.register_buffer("rotation_block", terms.rotation_mark(weight) if rotate else None)
        self.num_experts = len(weight)

    @property
    def scheme(self) -> Scheme:
        return Scheme(rotate=self.rotate)

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        held, run = self._buffers, _op if is_traced(hidden_states) else _experts
        return run(
            *(hidden_states.detach(), top_k_index, top_k_weights.detach()),
            *(
                held["gate_up_proj"],
                held["gate_up_proj_scale"],
                held["down_proj"],
                held["down_proj_scale"],
            ),
            *(self.gate, self.rotate, os.fspath(self.cache or "")),
        )

    def extra_repr(self) -> str:
        count, hidden, inner = self.down_proj.shape
        return f"{count} experts, hidden={hidden}, inner={inner}, gate={self.gate}"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        return super()._apply(terms.keeping_dtype(fn), recurse)

    def _save_to_state_dict(self, state: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        callers.refuse_save_pretrained(prefix + STACKS[0])
        super()._save_to_state_dict(state, prefix, keep_vars)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        """Float experts are quantised. A copy alone would truncate them."""
        mark = f"{prefix}rotation_block"
        for key in sorted(state.keys() & {prefix + name for name in STACKS}):
            if f"{key}_scale" not in state and terms.is_wide(state[key]):
                state[key], state[f"{key}_scale"] = quantized(state[key], self.rotate)
                state.update({mark: self.rotation_block} if self.rotate else {})
            elif self.rotate != (mark in state):
                raise ArgumentError(f"cannot load {key}: it is for rotate={not self.rotate}")
        super()._load_from_state_dict(state, prefix, *rest)


def _experts(
    x: Tensor,
    chosen: Tensor,
    weights: Tensor,
    gate_up: Tensor,
    gate_up_scale: Tensor,
    down: Tensor,
    down_scale: Tensor,
    gate: str,
    rotate: bool,
    cache: str,
) -> Tensor:
    projections = (gate_up, gate_up_scale, gate), (down, down_scale, "")
    if x.is_cpu and down.is_cpu:
        for projection in projections:
            x = plain.experts(x, chosen, *projection, Scheme(rotate=rotate))
        return plain.sum_choices(x, weights)
    routing, rows = Routing(chosen, len(down)), caches.rows_of(cache)
    for w, w_scale, its_gate in projections:
        values, x_scale = quantize(x.contiguous(), rotate=rotate)
        scales = {"w_scale": w_scale, "x_scale": x_scale}
        x = gather_gemm_scatter(
            values, w, routing, **scales, gate=its_gate, out_dtype=x.dtype, cache=rows
        )
    return sum_choices(x, weights)


_op = operator("int8_experts", _experts, lambda x, *_: x.new_empty(x.shape))
