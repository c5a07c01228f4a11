"""How far a format moves a model's predictions from those in float32."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lttune.check.batches import Batch
from lttune.check.findings import FLOAT, Accuracy
from lttune.check.stand_ins import Format, StandIn, use
from lttune.errors import ArgumentError


def measure(
    model: Any, layers: dict[str, StandIn], batches: Sequence[Batch], formats: dict[str, Format]
) -> dict[str, Accuracy]:
    """The formats take turns on each batch, so that only two batches of logits are ever held."""
    totals = {name: torch.zeros(3, dtype=torch.float64) for name in (FLOAT, *formats)}
    for batch in batches:
        use(layers, None)
        exact = batch.logits(model)
        totals[FLOAT] += _sums(batch, exact, exact)
        if totals[FLOAT].isnan().any():
            raise ArgumentError("the float model itself gives NaN; check its weights")
        for name, chosen in formats.items():
            use(layers, chosen)
            totals[name] += _sums(batch, exact, batch.logits(model))
        del exact
    use(layers, None)
    count = judged_count(batches)
    means = {name: (total / count).tolist() for name, total in totals.items()}
    return {
        name: Accuracy(max(kl, 0.0), math.exp(min(loss, 700)), same)
        for name, (kl, loss, same) in means.items()
    }


def judged_count(batches: Sequence[Batch]) -> int:
    return sum(len(part) for batch in batches for part in batch.parts())


def _sums(batch: Batch, exact: Tensor, found: Tensor) -> Tensor:
    """Of the KL divergence, of the answers' negative log-likelihood, and of equal top tokens."""
    sums = exact.new_zeros(3, dtype=torch.float64)
    for part in batch.parts():
        p, q = (logits[part].double().log_softmax(-1) for logits in (exact, found))
        sums[0] += (p.exp() * (p - q)).where(p != -math.inf, 0).sum()
        sums[1] -= q.gather(1, batch.answers.flatten()[part, None]).sum()
        sums[2] += (p.argmax(-1) == q.argmax(-1)).sum()
    return sums.cpu()
