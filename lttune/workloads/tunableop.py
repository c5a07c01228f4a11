"""The calls in the CSV files of PyTorch's TunableOp."""

import re
from collections.abc import Sequence
from pathlib import Path

from lttune.core.table import Table, is_comment
from lttune.workloads.calls import ROW_SCALES, Call, input_dtype

_OPERATOR = re.compile(r"(\w+?)tunableop_(\w+)_[nt]{2}")
# BLAS's m, n and k, in that order. Old versions of PyTorch leave the leading dimensions out.
_SIGNATURE = re.compile(
    r"(?P<layout>[nt]{2})_(?P<n>\d+)_(?P<m>\d+)_(?P<k>\d+)(?:_b_(?P<batches>\d+))?"
    r"(?:_ld_(?P<lda>\d+)_(?P<ldb>\d+)_(?P<ldc>\d+))?"
    r"(?:_rw_(?P<rowwise>[01]))?(?:_bias_(?P<bias>\w+))?"
)
# No other delimiter, or a whole row of a file that uses it would pass for a damaged one.
_LONE_OPERATOR = re.compile(r"\w*gemm\w*tunableop[^,;\t|]*")
_DTYPE = re.compile(r"float[48]_[^_]+(?:_x2)?|[^_]+")
_DTYPES = {"half": "float16", "float": "float32", "double": "float64"}
_EXTRAS = {
    "gemm": (),
    "gemmstridedbatched": (),
    "gemmandbias": ("bias",),
    "scaledgemm": ("aScale", "bScale"),
}


def is_tunableop_row(cells: Sequence[str]) -> bool:
    """Either half suffices, so that a damaged first row is reported and not taken for a title."""
    if not cells or is_comment(cells[0]):
        return False
    name = cells[0].lower()
    has_operator = "tunableop_" in name if len(cells) > 1 else _LONE_OPERATOR.fullmatch(name)
    return bool(has_operator) or any(_SIGNATURE.fullmatch(cell.lower()) for cell in cells[:2])


def tunableop_calls(table: Table, path: Path) -> list[Call]:
    """TunableOp lists a call once however often it ran, so repeats come from joining files."""
    return list(dict.fromkeys(table.good_rows(_call, path, has_header=False)))


def _call(row: Sequence[str]) -> Call | None:
    name, signature, *_ = *row, ""
    if name.lower() == "validator":
        return None
    operator, fields = _OPERATOR.fullmatch(name.lower()), _SIGNATURE.fullmatch(signature.lower())
    if not operator or not fields:
        raise ValueError(
            f"{','.join(row[:2])!r} is not a TunableOp row such as "
            "GemmTunableOp_Half_TN,tn_512_8_256_ld_256_256_512"
        )
    # A scaled GEMM names the dtypes of A, B and the output; the others have one for all.
    dtypes = [_DTYPES.get(dtype, dtype) for dtype in _DTYPE.findall(operator[2])] or ["unknown"]
    a, b, out = dtypes if len(dtypes) == 3 else ["_".join(dtypes)] * 3
    m, k, n = (int(fields[size]) for size in "mkn")
    layout = fields["layout"].upper()
    dense = {"lda": k if layout[0] == "T" else n, "ldb": m if layout[1] == "T" else k, "ldc": n}
    extras = list(_EXTRAS.get(operator[1], (operator[1],)))
    if fields["rowwise"] == "1":
        extras += ROW_SCALES
    if fields["bias"] not in (None, "none"):
        bias_dtype = _DTYPES.get(fields["bias"], fields["bias"])
        extras.append("bias" if bias_dtype == out else f"a {bias_dtype} bias")
    return Call(
        m,
        k,
        n,
        input_dtype(a, b),
        out,
        layout,
        is_batched=int(fields["batches"] or 1) != 1,
        is_padded=any(int(fields[ld] or size) != size for ld, size in dense.items()),
        extras=tuple(extras),
    )
