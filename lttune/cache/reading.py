"""Reading our caches and Paddle's."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from lttune.cache.columns import COLUMNS, PADDLE_COLUMNS, entry_parser
from lttune.cache.entry import Entry
from lttune.core.table import Table, is_numeric_row, open_table, unescaped
from lttune.errors import CacheWarning


@dataclass(frozen=True)
class Contents:
    entries: list[Entry]  # In file order, superseded rows included.
    is_ours: bool
    extra_columns: list[str] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)  # Titles and comments.


def read(path: Path) -> Contents:
    expected = "a cache: it has neither lttune's header nor rows of Paddle's twelve numbers"
    with open_table(path, _starts_cache, expected) as table:
        return _read_paddle(table) if _is_paddle_row(table.first_row) else _read_named(table, path)


def _is_paddle_row(cells: Sequence[str]) -> bool:
    return is_numeric_row(cells[: len(PADDLE_COLUMNS)])


def _starts_cache(cells: Sequence[str]) -> bool:
    is_wide = "algoid" in cells or len(cells) >= len(PADDLE_COLUMNS)
    return _is_paddle_row(cells) or (is_wide and {"m", "k", "n"} <= set(cells))


def _read_paddle(table: Table) -> Contents:
    parse = entry_parser({column: at for at, column in enumerate(PADDLE_COLUMNS)}, {})

    def entry(row: list[str]) -> Entry:
        if len(row) != len(PADDLE_COLUMNS):
            raise ValueError(f"a file without a header has 12 cells a row, not {len(row)}")
        return parse([*row, ""])

    return Contents([entry(table.first_row), *map(entry, table.rows())], is_ours=False)


def _read_named(table: Table, path: Path) -> Contents:
    positions = {name: at for name in COLUMNS if (at := table.position(name)) is not None}
    is_ours = len(positions) > len(PADDLE_COLUMNS)
    required = COLUMNS if is_ours else PADDLE_COLUMNS
    if missing := [name for name in required if name not in positions]:
        raise ValueError(f"the header lacks {', '.join(missing)}")
    extra: dict[str, int] = {}
    for at, heading in enumerate(table.first_row):
        if at not in positions.values():
            name = unescaped(heading) or f"column {at + 1}"  # pandas leaves its index unnamed.
            extra[name if name not in extra else f"{name} ({at + 1})"] = at

    parse = entry_parser(positions, extra)
    last_needed = max(positions.values())
    padding = [""] * (len(table.first_row) - last_needed)
    entries = []
    for row in table.rows(starts_with_text=0 in extra.values()):
        if len(row) <= last_needed or (is_ours and not row[positions["format"]].strip()):
            if not is_ours or not table.ended_mid_line:
                raise ValueError(f"the row is cut short: it lacks {table.first_row[last_needed]}")
            message = f"{path}, line {table.line}: left out the last row, which was cut short"
            warnings.warn(message, CacheWarning, stacklevel=2)
            break
        row += padding
        entries.append(parse(row))
    return Contents(entries, is_ours, list(extra), table.remarks)
