"""Files that list shapes: CSV files, caches, and other programs' records of their calls."""

import itertools
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from lttune.core.problem import USER_KERNEL, Shape, checked_size
from lttune.core.table import Table, is_numeric_row, open_table, whole_number
from lttune.core.variant import checked_form
from lttune.errors import CacheWarning, FileError
from lttune.workloads.calls import tunable_shapes
from lttune.workloads.cublaslt_log import is_log, log_calls
from lttune.workloads.grids import check_count, paddle_ms
from lttune.workloads.tunableop import is_tunableop_row, tunableop_calls

_PADDLE_CELLS = 12
# Each spelling of a heading, and the column that it names.
_COLUMNS = {name: name for name in ("M", "K", "N", "dtype", "variant", "op")}
_COLUMNS |= {f"out{gap}dtype": "outDtype" for gap in ("", " ", "_", "-")}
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
            shapes = _table_shapes(table, path, dtype or "int8", variant)
        if ms is None and _is_header(table.first_row) and table.position("M") is None:
            ms = _default_ms(table, path)
    shapes = of_dtype(shapes, dtype, path)
    if variant:
        shapes = [Shape(s.m, s.k, s.n, *checked_form(*s.form[:2], variant)) for s in shapes]
    return with_ms(list(dict.fromkeys(shapes)), ms)


def _table_shapes(table: Table, path: Path, dtype: str, variant: str) -> list[Shape]:
    if _is_header(table.first_row):
        at = {name: i for word, name in _COLUMNS.items() if (i := table.position(word)) is not None}
        if shapes := _listed(table.rows(), at, dtype, variant):
            return shapes
        raise FileError(f"{path} has a header but no shapes")
    if is_tunableop_row(table.first_row):
        return list(tunable_shapes(tunableop_calls(table), path))
    return _listed(_paddle_rows(table), {"M": 0, "K": 1, "N": 2}, dtype, variant)


def _default_ms(table: Table, path: Path) -> list[int]:
    ms, read = paddle_ms(), ["", *map(str.lower, _COLUMNS)]  # pandas leaves its index unnamed.
    # One of them may be M under another name, such as tokens or batch.
    if ignored := [name for name in table.first_row if name.lower() not in read]:
        message = (
            f"{path} has no column M, so the {len(ms)} default values of M are used; "
            f"ignored columns: {', '.join(ignored)}. Name a column M, or pass --m"
        )
        warnings.warn(message, CacheWarning, stacklevel=3)
    return ms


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


def _listed(
    rows: Iterable[Sequence[str]], at: Mapping[str, int], dtype: str, variant: str
) -> list[Shape]:
    """The distinct shapes in the columns `at`. Without a column M, 1 stands in for it."""
    listed: dict[Shape, None] = {}
    for row in rows:
        cells = {name: row[i].strip() if i < len(row) else "" for name, i in at.items()}
        if cells.get("op", "").lower() == USER_KERNEL:
            continue
        sizes = (whole_number(name, cells.get(name, "1")) for name in "MKN")
        m, k, n = map(checked_size, "MKN", sizes)
        named = cells.get("dtype") or dtype, cells.get("outDtype", "")
        listed[Shape(m, k, n, *checked_form(*named, variant or cells.get("variant", "")))] = None
        check_count(len(listed))
    return list(listed)


def _paddle_rows(table: Table) -> Iterator[list[str]]:
    for row in itertools.chain([table.first_row], table.rows()):
        if len(row) != _PADDLE_CELLS:
            raise ValueError(
                f"Paddle's cache has {_PADDLE_CELLS} cells a row, not {len(row)}; "
                "any other CSV file needs a header row with the columns K and N"
            )
        yield row
