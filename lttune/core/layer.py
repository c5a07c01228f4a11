"""The parts of a linear layer's call: `linear(x, weight, prologue, epilogue)`.

A field that has the name of one of `Operands` is an array, or None. Any other is an option. The
runtime and PyTorch's operator find them by that rule, so neither lists them again.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from lttune.core.call import Operands
from lttune.core.scheme import Scheme


class Weight(NamedTuple):
    """8-bit weights, and how their input is quantised."""

    w: Any  # int8 or e4m3 [N, K].
    w_scale: Any  # float32 [N].
    w_sums: Any = None  # The int32 sums of w's rows. They make the input asymmetric.
    x_scale: Any = None  # One float32, which makes it static.
    x_zero_point: Any = None  # One int32, if it is both.
    per_tensor: bool = False
    rotation: int = 0  # The one that w has had, and that x therefore gets.

    @property
    def scheme(self) -> Scheme:
        static, asymmetric = self.x_scale is not None, self.w_sums is not None
        fp8 = "float" in str(self.w.dtype)
        return Scheme(static, self.per_tensor, asymmetric, self.rotation, fp8)


class Prologue(NamedTuple):
    """What the quantising kernel does first: the RMSNorm of `norm_quantize`."""

    norm_weight: Any = None
    norm_eps: float = 0.0
    norm_adds_one: bool = False  # To its weight, as Gemma's does.


class Epilogue(NamedTuple):
    """What the GEMM does last, as in `gemm_dequant`."""

    bias: Any = None
    gate: str = ""


FIELDS = (*Weight._fields, *Prologue._fields, *Epilogue._fields)
_DEFAULTS = Weight._field_defaults | Prologue._field_defaults | Epilogue._field_defaults
OPTIONS = {name: type(_DEFAULTS[name]) for name in FIELDS if name not in Operands._fields}
_PROLOGUE_AT, _EPILOGUE_AT = len(Weight._fields), len(FIELDS) - len(Epilogue._fields)


def parts_of(values: Sequence[Any]) -> tuple[Weight, Prologue, Epilogue]:
    """From a value for each of FIELDS."""
    return (
        Weight._make(values[:_PROLOGUE_AT]),
        Prologue._make(values[_PROLOGUE_AT:_EPILOGUE_AT]),
        Epilogue._make(values[_EPILOGUE_AT:]),
    )
