"""The least time that a GPU's datasheet allows for a row."""

from lttune.cache.entry import Entry
from lttune.ops.limits import DATASHEETS


def limit_ms(entry: Entry) -> float | None:
    sheet = DATASHEETS.get(entry.origin.gpu)
    return sheet.least_ms(entry.problem) if sheet else None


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
