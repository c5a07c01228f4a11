"""Int8 linear layers for PyTorch inference, with per-token and per-channel scales.

model = lttune.torch.convert(model)
lttune.torch.tune(model, "cache.csv")
"""

from lttune.errors import SetupError

try:
    import torch  # noqa: F401
except ImportError as error:
    raise SetupError("lttune.torch needs PyTorch; install it, or lttune's torch extra") from error

from lttune.torch.conversion import convert
from lttune.torch.layer import Int8Linear
from lttune.torch.tuning import tune, warm_up

__all__ = ["Int8Linear", "convert", "tune", "warm_up"]
