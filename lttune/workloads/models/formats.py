"""What a quantised layer multiplies, whichever program wrote it."""

from dataclasses import dataclass, field
from typing import NamedTuple

from lttune.core.dtypes import FP8
from lttune.core.variant import SCALES

TENSOR, ROW = SCALES


@dataclass(frozen=True)
class Format:
    dtype: str | None  # None: lttune has no GEMM for it.
    # TENSOR or ROW, of the weights and of the activations. int8 plans serve any.
    scales: tuple[str, str] = TENSOR, TENSOR
    name: str = field(default="", compare=False)  # For messages, if lttune cannot run it.

    @property
    def tuned_scales(self) -> str:
        """A GEMM takes the same kind for both, and one scale can be repeated for each row."""
        return ROW if ROW in self.scales else TENSOR


INT8, FP8_TENSOR, FP8_ROW = Format("int8"), Format(FP8), Format(FP8, (ROW, ROW))


def foreign(name: str) -> Format:
    return Format(None, name=name)


class Operand(NamedTuple):
    """The weights or the activations of a layer."""

    dtype: str  # int8, FP8, or the config's word for another.
    scales: str  # TENSOR, ROW, or the config's word for others, such as block.


def format_of(method: str, weights: Operand, inputs: Operand | None) -> Format:
    """lttune multiplies 8 bits by 8 bits, and scales only the finished sums.

    fp8 weights that cannot run so count as int8, which is what vLLM's flag makes of them.
    """
    runs_as_stored = inputs and inputs.dtype == FP8 and {weights.scales, inputs.scales} <= {*SCALES}
    if weights.dtype == FP8 and weights.scales in (*SCALES, "block") and not runs_as_stored:
        return INT8
    if inputs is None or inputs.dtype != weights.dtype or weights.dtype not in ("int8", FP8):
        activations = inputs.dtype if inputs else "16-bit"
        return foreign(f"{method} with {weights.dtype} weights and {activations} activations")
    scales = weights.scales, inputs.scales
    if others := [kind for kind in scales if kind not in SCALES]:
        return foreign(f"{method} with {others[0]} scales for {weights.dtype}")
    return INT8 if weights.dtype == "int8" else Format(FP8, scales)
