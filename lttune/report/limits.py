"""The least time that a GPU's datasheet allows for a problem."""

from typing import NamedTuple

from lttune.cache.entry import Entry
from lttune.core.dtypes import GEMM_DTYPES, ITEM_BYTES
from lttune.ops import GEMM, GEMM_DEQUANT


class Datasheet(NamedTuple):
    bandwidth_gb_s: int
    int8_tops: int  # Dense: half of the figure that NVIDIA gives "with sparsity".

    def tops(self, dtype: str) -> int:
        """On these boards, tensor cores take the same bytes a second of every dtype."""
        return self.int8_tops // ITEM_BYTES[dtype]


# By the driver's whole name, since boards that share a part of it differ widely.
DATASHEETS = {
    "NVIDIA A10": Datasheet(600, 250),
    "NVIDIA A100-PCIE-40GB": Datasheet(1555, 624),
    "NVIDIA A100-SXM4-40GB": Datasheet(1555, 624),
    "NVIDIA A100 80GB PCIe": Datasheet(1935, 624),
    "NVIDIA A100-SXM4-80GB": Datasheet(2039, 624),
    "NVIDIA H100 PCIe": Datasheet(2000, 1513),
    "NVIDIA H100 80GB HBM3": Datasheet(3350, 1979),
    "NVIDIA H200": Datasheet(4800, 1979),
    "NVIDIA L40S": Datasheet(864, 733),
}


def limit_ms(entry: Entry) -> float | None:
    """The larger of the times to move x, w and the result once, and to multiply at the peak."""
    p, sheet = entry.problem, DATASHEETS.get(entry.origin.gpu)
    is_dense = p.op in (GEMM.name, GEMM_DEQUANT.name) and p.dtype in GEMM_DTYPES
    if sheet is None or not is_dense or p.out_dtype not in ITEM_BYTES:
        return None
    moved_bytes = (p.m + p.n) * p.k * ITEM_BYTES[p.dtype] + p.m * p.n * ITEM_BYTES[p.out_dtype]
    return max(moved_bytes / sheet.bandwidth_gb_s / 1e6, p.operations / sheet.tops(p.dtype) / 1e9)


def explanation(entry: Entry) -> str:
    """Which figures give the limit of this row and its like, or why there is none."""
    gpu = entry.origin.gpu
    if limit_ms(entry) is not None:
        sheet = DATASHEETS[gpu]
        return (
            f"The limit is the larger of bytes / {sheet.bandwidth_gb_s} GB/s and operations / "
            f"{sheet.tops(entry.problem.dtype)} TOPS, from the datasheet's memory bandwidth and "
            "dense int8 peak. "
            "The bytes are those of x, w and the result, once each."
        )
    if not gpu:
        reason = "The file names no GPU"
    elif gpu in DATASHEETS:
        reason = "lttune has no datasheet figures for this operation"
    else:
        reason = f"lttune has no datasheet figures for {gpu}"
    return f"{reason}, so the plots show TOPS and not a share of the hardware's limit."
