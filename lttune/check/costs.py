"""Which layers cause the KL divergence, from one backward pass.

Let d be the error that a layer adds to its output, and g the gradient at that output of the
log-likelihood of tokens drawn from the model's own predictions. To second order, the layer then
causes a KL divergence of E[(g . d)^2] / 2. The size of d alone says little, as a model ignores
large errors in some directions and amplifies small ones in others.
"""

import inspect
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lttune.check.batches import Batch
from lttune.check.stand_ins import Format, StandIn, recomputed, use


class _Probe(torch.autograd.Function):  # type: ignore[misc]  # PyTorch is optional.
    """Hands y on, and gives the layer's cost as the gradient of `cost`."""

    @staticmethod
    def forward(
        context: Any, cost: Tensor, rounded: Callable[..., Tensor], y: Tensor, *inputs: Tensor
    ) -> Tensor:
        context.rounded = rounded
        context.save_for_backward(y, *inputs)
        return y.clone()

    @staticmethod
    def backward(context: Any, of_y: Tensor) -> tuple[Tensor | None, ...]:
        y, *inputs = context.saved_tensors
        # The errors of different tokens count as independent, which takes far fewer draws.
        effects = (of_y * (context.rounded(*inputs) - y)).sum(-1)
        return effects.square().sum() / 2, None, of_y, *[None] * len(inputs)


def _probed(stand_in: StandIn, chosen: Format, cost: Tensor, layer: Any) -> Callable[..., Tensor]:
    def rounded(*inputs: Tensor) -> Tensor:
        return chosen(stand_in.widened())(*inputs)

    def run(*args: Tensor, **kwargs: Tensor) -> Tensor:
        inputs = inspect.signature(layer.forward).bind(*args, **kwargs).args
        return _Probe.apply(cost, rounded, layer(*inputs), *inputs)

    return run


def _blocks(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        yield from child if isinstance(child, nn.ModuleList) else _blocks(child)


def estimate(
    model: Any, layers: dict[str, StandIn], batch: Batch, chosen: Format
) -> dict[str, float]:
    """The KL divergence that each layer would cause if it alone were in this format."""
    costs = {
        name: batch.inputs.new_zeros((), dtype=torch.float32).requires_grad_() for name in layers
    }
    for name, layer in layers.items():
        layer.format = partial(_probed, layer, chosen, costs[name])
    blocks = set(_blocks(model))
    for block in blocks:  # Or all their activations and float32 weights would be kept.
        block.forward = partial(recomputed, block.forward)
    try:
        # Our kernels run on this thread, whose GPU is the current one.
        with torch.enable_grad(), torch.autograd.set_multithreading_enabled(False):
            logits = batch.logits(model)
            logits.backward(_turned_into_gradient(logits.detach().clone(), batch))
    finally:
        use(layers, None)
        for block in blocks:
            del block.forward
    count = sum(map(len, batch.parts()))
    return {name: float(cost.grad) / count for name, cost in costs.items() if cost.grad is not None}


def _turned_into_gradient(logits: Tensor, batch: Batch) -> Tensor:
    """That of the drawn tokens' negative log-likelihood, in place."""
    draws = torch.Generator(logits.device).manual_seed(0)
    logits[batch.answers.flatten() < 0] = 0
    for part in batch.parts():
        p = logits[part].softmax(-1)
        drawn = p.multinomial(1, generator=draws)
        logits[part] = p.scatter_(1, drawn, p.gather(1, drawn) - 1)
    return logits
