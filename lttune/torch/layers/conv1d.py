"""The int8 layer that takes the place of transformers' Conv1D, as in GPT-2."""

from transformers.pytorch_utils import Conv1D

from lttune.torch.layers.int8 import Dense, Int8Linear


@Int8Linear.register
class Int8Conv1D(Dense, Conv1D):  # type: ignore[misc]
    """It counts as an Int8Linear. But its weight shows [K, N], so it is no nn.Linear."""

    ORDER = "kn"
    nf = property(lambda self: self.out_features)
    nx = property(lambda self: self.in_features)
    __repr__ = Dense.__repr__
