"""Convert, tune and run a model with PyTorch: python examples/with_pytorch.py"""

import torch
from torch import nn

import lttune.torch


class FeedForward(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up = nn.Linear(2048, 8192), nn.Linear(2048, 8192)
        self.act, self.down = nn.SiLU(), nn.Linear(8192, 2048)

    def forward(self, x):
        return self.down(self.act(self.gate(x)) * self.up(x))


model = FeedForward().to("cuda", torch.bfloat16)
x = torch.randn(2, 8, 2048, device="cuda", dtype=torch.bfloat16)
exact = model(x)

lttune.torch.convert(model)
lttune.torch.tune(model, "example-cache.csv", m=[1, 16, 256])
print(model.gate.explain(16))

print(f"relative error: {(model(x) - exact).norm() / exact.norm():.3f}")
