"""What the columns of a table of shapes mean, under the headings that people give them."""

import re
from collections.abc import Sequence

from lttune.core.dtypes import dtype_name
from lttune.core.problem import USER_KERNEL, Shape, checked_size
from lttune.core.table import is_number, whole_number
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
    "batch": "batch|batches|batchcount|numbatches",
}
_INPUT_DTYPES = ("dtype", "the activations' dtype", "the weights' dtype", "a", "b")
# Headings that may describe another problem, in ways too various to read.
_SUSPECT = re.compile(
    r".*(dtype|bias|batch|layout|transpose|stride|scale|quant|precision|epilogue|experts|spars).*"
    r"|([a-d]|in|input|out|output|compute)?type|trans[ab]?|ld[a-d]|beta|act|activation"
    r"|bs|g|(num)?groups|groupcount"
)
# Headings of one letter, whose cells say what they are. CUTLASS's profiler describes the operands
# of D = A * B + C there, as in `s8:row`. Others call the batch B.
_LETTERS = ("a", "b", "c", "d")
_OPERAND = re.compile(
    r"(?P<dtype>(torch\.)?([sui]|[bt]?f|fp|u?int|b?float)(4|8|16|32|64)(_\w+)?|f?e\dm\d"
    r"|(?!void)\w+(?=:(row|col)))(:(?P<layout>\w+))?"
)
_TUNED_LAYOUTS = {"a": ("row", "t"), "b": ("column", "col", "n")}
_CUTLASS_DTYPES = {
    "s8": "int8",
    "s32": "int32",
    "e4m3": "fp8",
    "fe4m3": "fp8",
    "f16": "fp16",
    "f32": "fp32",
    "f64": "fp64",
}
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
        self._header = header
        self._letters = {i: words[i] for i in others if words[i] in _LETTERS}
        self._b_may_be_batch = self.has_m and "batch" not in self._at and "a" not in words
        # Both are complete once the rows are read.
        self.unread = [header[i] for i in others]
        self.suspect = [header[i] for i in others if _SUSPECT.fullmatch(words[i])]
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
        cells |= self._lettered(row)
        m, k, n = (checked_size(name, whole_number(name, cells.get(name, "1"))) for name in "MKN")
        if (batch := whole_number("the batch", cells.get("batch") or "1")) != 1:
            raise ValueError(f"it is a batch of {batch} GEMMs, and only single ones can be tuned")
        dtype = self._input_dtype(cells)
        out_dtype = _dtype(cells.get("outDtype") or cells.get("d") or cells.get("c", ""))
        form = checked_form(dtype, out_dtype, self._variant or _variant(cells, dtype))
        if dtype == "int8" and out_dtype and not form[1]:
            self.int8_out_dtypes.add(out_dtype)
        return Shape(m, k, n, *form)

    def _lettered(self, row: Sequence[str]) -> dict[str, str]:
        """The operands' dtypes by their letters, and the batch if B is that."""
        cells = {}
        for i, letter in self._letters.items():
            heading, cell = self._header[i], row[i].strip().lower() if i < len(row) else ""
            if operand := _OPERAND.fullmatch(cell):
                cells[letter], layout = operand["dtype"], operand["layout"]
                self.unread = [other for other in self.unread if other != heading]
                if layout and layout not in _TUNED_LAYOUTS.get(letter, [layout]):
                    self._suspect(f"the layout of {heading}")
            elif letter == "b" and self._b_may_be_batch and is_number(cell):
                cells["batch"] = cell
            elif letter == "b" and cell:
                self._suspect(heading)
        return cells

    def _suspect(self, what: str) -> None:
        if what not in self.suspect:
            self.suspect.append(what)

    def _input_dtype(self, cells: dict[str, str]) -> str:
        named = {_dtype(cell) for column in _INPUT_DTYPES if (cell := cells.get(column))}
        if len(named) > 1:
            raise ValueError(f"its inputs are {' and '.join(sorted(named))}, but need one dtype")
        return named.pop() if named else self._dtype


def _dtype(cell: str) -> str:
    return dtype_name(_CUTLASS_DTYPES.get(cell.lower(), cell))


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
