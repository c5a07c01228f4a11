"""The least time that a GPU allows for a problem."""

from typing import NamedTuple

from lttune.cache.entry import Origin
from lttune.core.dtypes import GEMM_DTYPES, ITEM_BYTES
from lttune.core.problem import Problem
from lttune.ops import GEMM, GEMM_DEQUANT


class Rates(NamedTuple):
    bandwidth_gb_s: int
    int8_tops: int  # Dense: half of the figure that NVIDIA gives "with sparsity".

    def tops(self, dtype: str) -> int:
        """On these boards, tensor cores take the same bytes a second of every dtype."""
        return self.int8_tops // ITEM_BYTES[dtype]

    def least_ms(self, p: Problem) -> float | None:
        """The larger of the times to move x, w and the result once, and to multiply at the peak."""
        is_dense = p.op in (GEMM.name, GEMM_DEQUANT.name) and p.dtype in GEMM_DTYPES
        if not is_dense or p.out_dtype not in ITEM_BYTES:
            return None
        moved_bytes = (p.m + p.n) * p.k * ITEM_BYTES[p.dtype] + p.m * p.n * ITEM_BYTES[p.out_dtype]
        return max(moved_bytes / self.bandwidth_gb_s / 1e6, p.operations / self.tops(p.dtype) / 1e9)


# By the driver's whole name, since boards that share a part of it differ widely.
DATASHEETS = {
    "NVIDIA A10": Rates(600, 250),
    "NVIDIA A100-PCIE-40GB": Rates(1555, 624),
    "NVIDIA A100-SXM4-40GB": Rates(1555, 624),
    "NVIDIA A100 80GB PCIe": Rates(1935, 624),
    "NVIDIA A100-SXM4-80GB": Rates(2039, 624),
    "NVIDIA H100 PCIe": Rates(2000, 1513),
    "NVIDIA H100 80GB HBM3": Rates(3350, 1979),
    "NVIDIA H200": Rates(4800, 1979),
    "NVIDIA L40S": Rates(864, 733),
}
# What a large copy and the fastest large GEMMs really reach.
REACHED = {"NVIDIA H100 80GB HBM3": Rates(3000, 1600), "NVIDIA H200": Rates(4300, 1600)}


def floor_ms(problem: Problem, origin: Origin) -> float:
    """A time that no plan beats by enough to win, or 0. Warm weights need not be moved."""
    rates = REACHED.get(origin.gpu) or DATASHEETS.get(origin.gpu)
    is_cold = origin.settings and not origin.settings.warm
    return (rates and is_cold and rates.least_ms(problem)) or 0
