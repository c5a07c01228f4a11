"""Int8 linear layers for PyTorch inference.

model = lttune.torch.convert(model)
lttune.torch.tune(model, "cache.csv")
"""

from lttune.errors import SetupError

try:
    import torch  # noqa: F401
except ImportError as error:
    raise SetupError("lttune.torch needs PyTorch; install it, or lttune's torch extra") from error

from lttune.torch.checkpoints.loading import load
from lttune.torch.checkpoints.saving import save
from lttune.torch.conversion import convert
from lttune.torch.layers.int8 import Int8Linear
from lttune.torch.tuning import tune, warm_up

__all__ = ["Int8Linear", "convert", "load", "save", "tune", "warm_up"]
