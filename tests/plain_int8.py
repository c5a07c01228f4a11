"""The arithmetic of Int8Linear in plain PyTorch."""

import copy

import torch
from torch import nn

from lttune.torch import Int8Linear
from lttune.torch.plain import rotated, steps


class PlainLinear(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.weight, self.scale, self.bias = layer.weight.qdata, layer.weight.scale, layer.bias
        self.rotation = layer.weight.rotation

    def forward(self, x):
        rows = rotated(x, self.rotation, as_kernel=True)
        largest = rows.abs().amax(dim=-1, keepdim=True)
        # PyTorch would multiply by the reciprocal of a plain number, which rounds differently.
        x_scale = largest / torch.full_like(largest, 127)
        values = steps(rows, x_scale, self.rotation).nan_to_num(0).round()
        sums = values.double() @ self.weight.double().T
        y = sums.float() * self.scale * x_scale
        return (y if self.bias is None else y + self.bias).to(x.dtype)


def plain_twin(model):
    """A copy of a converted model that shares its tensors and runs none of lttune's kernels."""
    shared = {id(tensor): tensor for tensor in (*model.parameters(), *model.buffers())}
    shared |= {id(m): PlainLinear(m) for m in model.modules() if isinstance(m, Int8Linear)}
    return copy.deepcopy(model, shared)
