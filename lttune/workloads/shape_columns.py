"""What the columns of a table of shapes mean, under the headings that people give them."""

import re
from collections.abc import Sequence

from lttune.core.dtypes import dtype_name
from lttune.core.problem import USER_KERNEL, Shape, checked_size
from lttune.core.table import whole_number
from lttune.core.variant import Variant, checked_form

# Each column's headings, in lower case and without spaces, hyphens and underscores.
_HEADINGS = {
    "M": "m",
    "K": "k",
    "N": "n",
    "op": "op",
    "variant": "variant",
    "dtype": "(in|input)?(dtype|datatype)",
    "the activations' dtype": "[ax]dtype|q?dtype[ax]|act(ivation)?dtype",
    "the weights' dtype": "[bw]dtype|q?dtype[bw]|weights?dtype",
    "outDtype": "(out|output|d|y)dtype|dtype(out|d|y)",
    "bias": "(has|use|with)?bias",
    "batch": "b|batch|batches|batchcount|numbatches",
}
_INPUT_DTYPES = ("dtype", "the activations' dtype", "the weights' dtype")
# Headings that may describe another problem, in ways too various to read.
_SUSPECT = re.compile(
    r".*(dtype|bias|batch|layout|transpose|stride|scale|quant|precision|epilogue|experts|spars).*"
    r"|([a-d]|in|input|out|output|compute)?type|trans[ab]?|ld[a-d]|beta|act|activation"
    r"|bs|g|(num)?groups|groupcount"
)
_TOTAL = re.compile(r"(grand |sub-? ?)?totals?(:| \(.*\))?")
_YES, _NO = ("true", "yes", "y", "1", "1.0"), ("false", "no", "n", "0", "0.0", "none", "")


class Columns:
    """Reads the rows below one header. A row that names no dtype has `dtype`."""

    def __init__(self, header: Sequence[str], dtype: str, variant: str) -> None:
        self._dtype, self._variant = dtype, variant
        self._at: dict[str, int] = {}
        words = [re.sub("[ _-]", "", heading.lower()) for heading in header]
        for column, pattern in _HEADINGS.items():
            found = [i for i, word in enumerate(words) if re.fullmatch(pattern, word)]
            if len(found) > 1:
                raise ValueError(f"the header has the column {column} twice")
            # In a table without M, "batch" may well be its name for M.
            if found and (column != "batch" or self.has_m):
                self._at[column] = found[0]
        others = [i for i, word in enumerate(words) if word and i not in self._at.values()]
        self.unread = [header[i] for i in others]
        self.suspect = [
            header[i] for i in others if _SUSPECT.fullmatch(words[i]) or words[i] == "b"
        ]
        # What int8 rows ask for as their output. A shape cannot hold it: --out-dtype decides.
        self.int8_out_dtypes: set[str] = set()

    @property
    def has_m(self) -> bool:
        return "M" in self._at

    def shape(self, row: Sequence[str]) -> Shape | None:
        """None for a row that is no GEMM. Without a column M, 1 stands in. Raises ValueError."""
        cells = {name: row[i].strip() if i < len(row) else "" for name, i in self._at.items()}
        is_total = any(_TOTAL.fullmatch(cell.strip().lower()) for cell in row)
        if cells.get("op", "").lower() == USER_KERNEL or is_total:
            return None
        m, k, n = (checked_size(name, whole_number(name, cells.get(name, "1"))) for name in "MKN")
        if (batch := whole_number("the batch", cells.get("batch") or "1")) != 1:
            raise ValueError(f"it is a batch of {batch} GEMMs, and only single ones can be tuned")
        dtype, out_dtype = self._input_dtype(cells), dtype_name(cells.get("outDtype", ""))
        form = checked_form(dtype, out_dtype, self._variant or _variant(cells, dtype))
        if dtype == "int8" and out_dtype and not form[1]:
            self.int8_out_dtypes.add(out_dtype)
        return Shape(m, k, n, *form)

    def _input_dtype(self, cells: dict[str, str]) -> str:
        named = {dtype_name(cell) for column in _INPUT_DTYPES if (cell := cells.get(column))}
        if len(named) > 1:
            raise ValueError(f"its inputs are {' and '.join(sorted(named))}, but need one dtype")
        return named.pop() if named else self._dtype


def _variant(cells: dict[str, str], dtype: str) -> str:
    text, bias = cells.get("variant", "").lower(), cells.get("bias", "").lower()
    if bias not in (*_YES, *_NO):
        raise ValueError(f"bias is {cells['bias']!r}, not true or false")
    variant = Variant.of(text)
    # The plans of int8 and of experts serve with or without a bias. An unknown variant stays as
    # it is, to be refused.
    if bias in _NO or dtype == "int8" or variant.group_count or str(variant) != text:
        return text
    return str(variant._replace(bias=True))
