"""The parts of a linear layer's call: `linear(x, weight, prologue, epilogue)`.

A field that has the name of one of `Operands` is an array, or None. Any other is an option. The
runtime and PyTorch's operator find them by that rule, so neither lists them again.
"""

from typing import Any, NamedTuple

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


class KeptWeight(Weight):
    """One that a layer holds. Its arrays stay in place, so the runtime describes it only once."""

    description: Any = None

    def __reduce__(self) -> tuple[Any, ...]:
        return KeptWeight, tuple(self)


class Prologue(NamedTuple):
    """What the quantising kernel does first, as in `norm_quantize`."""

    norm_weight: Any = None
    norm_eps: float = 0.0
    norm_adds_one: bool = False  # To its weight, as Gemma's does.
    residual: Any = None  # Like x, to which it is added before the norm.
    constant_weights: bool = False  # The GEMM may fetch them while earlier kernels still run.
    keeps_norm: bool = False  # Its floats are returned too, in the place of the residual's sum.
    # These make it a LayerNorm, which may have a weight and a bias for each of x's samples.
    norm_centers: bool = False
    norm_bias: Any = None
    # Siblings quantise x once. The first returns that last, and the others take it as `quantized`.
    keeps_quantized: bool = False
    quantized: Any = None

    @property
    def only_quantizes(self) -> bool:
        return self._replace(constant_weights=False) == NO_PROLOGUE

    @property
    def returns_floats(self) -> bool:
        return self.keeps_norm or self.residual is not None


def layer_norm_shapes(x: tuple[Any, ...]) -> list[tuple[Any, ...]]:
    """Those that a LayerNorm's weight and bias may have, given the shape of x."""
    return [x[-1:], *((samples, *[1] * (len(x) - 2), x[-1]) for samples in (1, *x[:-1][:1]))]


class Epilogue(NamedTuple):
    """What the GEMM does last, as in `gemm_dequant`."""

    bias: Any = None
    gate: str = ""
    activation: str = ""  # Of the result itself, without a gate.


NO_PROLOGUE, NO_EPILOGUE = Prologue(), Epilogue()
# An operator takes the fields of all three parts, one after another.
FIELDS = (*Weight._fields, *Prologue._fields, *Epilogue._fields)
_PROLOGUE_AT, _EPILOGUE_AT = len(Weight._fields), -len(Epilogue._fields)


def parts_of(values: tuple[Any, ...]) -> tuple[Weight, Prologue, Epilogue]:
    """From the values of `FIELDS`."""
    new, first, last = tuple.__new__, values[_PROLOGUE_AT:_EPILOGUE_AT], values[_EPILOGUE_AT:]
    return new(Weight, values[:_PROLOGUE_AT]), new(Prologue, first), new(Epilogue, last)
