"""Files that list shapes: CSV files, caches, and other programs' records of their calls."""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from lttune.core.dtypes import DEQUANT_DTYPES
from lttune.core.problem import Shape, checked_size
from lttune.core.table import Table, is_numeric_row, open_table
from lttune.core.variant import checked_form
from lttune.errors import CacheWarning, FileError
from lttune.workloads.calls import tunable_shapes
from lttune.workloads.cublaslt_log import is_log, log_calls
from lttune.workloads.grids import check_count, paddle_ms
from lttune.workloads.shape_columns import Columns
from lttune.workloads.tunableop import is_tunableop_row, tunableop_calls

_PADDLE_CELLS = 12
# The outputs of int8 that a sweep tunes unless told otherwise.
_USUAL_INT8_OUT_DTYPES = {"int32", DEQUANT_DTYPES[0]}
_EXPECTED = (
    "a shapes file: it has no header row with the columns K and N, such as M,K,N, and is neither "
    "Paddle's cache, TunableOp's CSV nor a cuBLASLt log in a regular file"
)


def read_shapes(
    path: Path, ms: Sequence[int] | None = None, dtype: str | None = None, variant: str = ""
) -> list[Shape]:
    """Read a file of any kind, told by its content.

    `ms` and `variant` take the place of the file's. `dtype` is that of the rows which name none,
    and leaves out those which name another.
    """
    if is_log(path):
        shapes = list(tunable_shapes(log_calls(path), path))
    else:
        with open_table(path, _starts_table, _EXPECTED) as table:
            if _is_header(table.first_row):
                columns = Columns(table.first_row, dtype or "int8", variant)
                shapes = _distinct(_listed_shapes(table, columns, path))
                if ms is None and not columns.has_m:
                    ms = _default_ms(columns, path)
                else:
                    _warn_of_suspect_columns(columns, path)
            elif is_tunableop_row(table.first_row):
                shapes = list(tunable_shapes(tunableop_calls(table, path), path))
            else:
                shapes = _distinct(_paddle_shapes(table, path, dtype or "int8", variant))
    shapes = of_dtype(shapes, dtype, path)
    if variant:
        shapes = [Shape(s.m, s.k, s.n, *checked_form(*s.form[:2], variant)) for s in shapes]
    return with_ms(list(dict.fromkeys(shapes)), ms)


def _listed_shapes(table: Table, columns: Columns, path: Path) -> Iterator[Shape]:
    count, sums, is_sum = 0, (0, 0), False
    for shape in table.good_rows(columns.shape, path, has_header=True):
        is_sum = count > 1 and sums == (shape.k, shape.n)
        count, sums = count + 1, (sums[0] + shape.k, sums[1] + shape.n)
        yield shape
    if not count:
        raise FileError(f"{path} has a header but no shapes")
    # A total under a label that we do not know, or a true shape: 128, 256, 384 ends in a sum too.
    if is_sum:
        _warn(
            f"{path}: the last row's K and N are the sums of those above. It is kept as a shape; "
            "if it is a total, delete it or label it Total"
        )
    if others := columns.int8_out_dtypes - _USUAL_INT8_OUT_DTYPES:
        _warn(
            f"{path} has int8 rows with the output {' or '.join(sorted(others))}, which is not "
            f"read: for int8, --out-dtype chooses among {', '.join(DEQUANT_DTYPES)}"
        )


def _paddle_shapes(table: Table, path: Path, dtype: str, variant: str) -> Iterator[Shape]:
    columns = Columns(("M", "K", "N"), dtype, variant)

    def read(row: list[str]) -> Shape | None:
        if len(row) < _PADDLE_CELLS or any(row[_PADDLE_CELLS:]):
            raise ValueError(
                f"Paddle's cache has {_PADDLE_CELLS} cells a row, not {len(row)}; "
                "any other CSV file needs a header row with the columns K and N"
            )
        return columns.shape(row)

    return table.good_rows(read, path, has_header=False)


def _distinct(shapes: Iterable[Shape]) -> list[Shape]:
    distinct: dict[Shape, None] = {}
    for shape in shapes:
        distinct[shape] = None
        check_count(len(distinct))
    return list(distinct)


def _default_ms(columns: Columns, path: Path) -> list[int]:
    ms = paddle_ms()
    # One of them may be M under another name, such as tokens or batch.
    if columns.unread:
        _warn(
            f"{path} has no column M, so the {len(ms)} default values of M are used; "
            f"ignored columns: {', '.join(columns.unread)}. Name a column M, or pass --m"
        )
    return ms


def _warn_of_suspect_columns(columns: Columns, path: Path) -> None:
    if columns.suspect:
        _warn(
            f"{path}: these columns may change the problem, but are not read: "
            f"{', '.join(columns.suspect)}. `lttune shapes` prints what is tuned"
        )


def _warn(message: str) -> None:
    warnings.warn(message, CacheWarning, stacklevel=4)


def of_dtype(shapes: list[Shape], dtype: str | None, source: Path | str) -> list[Shape]:
    if kept := [shape for shape in shapes if dtype in (None, shape.dtype)]:
        return kept
    found = " and ".join(dict.fromkeys(shape.dtype for shape in shapes))
    raise FileError(
        f"{source} has {found} shapes, but none of {dtype}. "
        "--dtype chooses among the dtypes that a file names, and does not change them"
    )


def with_ms(shapes: list[Shape], ms: Sequence[int] | None) -> list[Shape]:
    if ms is None:
        return shapes
    ms = ms or paddle_ms()
    layers = dict.fromkeys((shape.k, shape.n, *shape.form) for shape in shapes)
    check_count(len(ms) * len(layers))
    return [Shape(checked_size("M", m), *layer) for layer in layers for m in ms]


def _is_header(cells: Sequence[str]) -> bool:
    return {"k", "n"} <= {cell.lower() for cell in cells}


def _starts_table(cells: Sequence[str]) -> bool:
    return _is_header(cells) or is_tunableop_row(cells) or is_numeric_row(cells)
