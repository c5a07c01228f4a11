"""Reading CSV files as people and spreadsheets save them."""

import csv
import gzip
import itertools
import math
import re
import warnings
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from decimal import Decimal
from pathlib import Path
from typing import TypeVar

from lttune.errors import CacheWarning, FileError, file_errors

DELIMITERS = ",;\t|"
# How many lines of titles and blanks may stand above a table.
MAX_PREAMBLE_LINES = 50
MAX_LINE_CHARS = 2**16
# A warning names this many bad rows, and counts the rest.
MAX_NAMED_ROWS = 5

_Read = TypeVar("_Read")

_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d{1,3})?")
_GROUPED = re.compile(r"[1-9]\d{0,2}([.,' \u00a0\u202f]\d{3})+")
# A spreadsheet's #N/A, #REF! or #DIV/0! is a damaged value, and no comment.
_COMMENT = re.compile(r"#(?!n/a$|(div/0|name|null|num|ref|spill|value)[!?]$)", re.IGNORECASE)
# What a spreadsheet runs as a formula, behind the apostrophes that prevent it.
_FORMULA = re.compile(r"'*\s*[=+\-@]")


def is_number(cell: str) -> bool:
    return _NUMBER.fullmatch(cell.strip()) is not None


def is_comment(first_cell: str) -> bool:
    return _COMMENT.match(first_cell) is not None


def is_numeric_row(cells: Sequence[str]) -> bool:
    """A few numbers suffice, so that a damaged first row is reported and not taken for a title."""
    return sum(map(is_number, cells)) >= 4 and not is_comment(cells[0])


def escaped(text: str) -> str:
    """Put an apostrophe before text that a spreadsheet would take for a formula."""
    return f"'{text}" if _FORMULA.match(text) and not is_number(text) else text


def unescaped(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and escaped(cell[1:]) == cell else cell


def whole_number(column: str, cell: str) -> int:
    """Read `4096`, `4096.0` or `4.096E+03`. Raises ValueError."""
    try:
        return int(cell)
    except ValueError:
        cell = cell.strip()
    if _GROUPED.fullmatch(cell):
        raise ValueError(f"{column} is {cell!r}: write whole numbers without digit separators")
    if is_number(cell) and (value := Decimal(cell.replace(",", "."))) == int(value):
        return int(value)
    raise ValueError(f"{column} is {repr(cell) if cell else 'empty'}, not a whole number")


def real_number(column: str, cell: str) -> float:
    """Read a finite number, zero or more, with a decimal point or comma. Raises ValueError."""
    try:
        value = float(cell.replace(",", "."))
    except ValueError:
        value = math.nan
    if not 0.0 <= value < math.inf:
        raise ValueError(f"{column} is {cell.strip()!r}, not a number of zero or more")
    return value


class Table:
    """The rows of a file, from the first one that its reader recognises."""

    def __init__(self, lines: Iterable[str], delimiter: str, preamble: Sequence[str]) -> None:
        self._last_line = ""
        # Unless strict, a quote that is never closed swallows the rows below it.
        self._reader = csv.reader(
            self._noting(lines), delimiter=delimiter, skipinitialspace=True, strict=True
        )
        self._skipped_lines = len(preamble)
        # The titles and comments that were passed over.
        self.remarks = [text for line in preamble if (text := line.strip(f"{DELIMITERS} \r\n"))]
        self.first_row = [cell.strip() for cell in next(self._reader)]
        while not self.first_row[-1]:
            self.first_row.pop()

    def _noting(self, lines: Iterable[str]) -> Iterator[str]:
        for self._last_line in lines:
            yield self._last_line

    @property
    def ended_mid_line(self) -> bool:
        """Whether the file ends in the current row, with no line break."""
        return not self._last_line.endswith(("\n", "\r"))

    @property
    def line(self) -> int:
        return self._skipped_lines + self._reader.line_num

    def position(self, column: str) -> int | None:
        """Where the header has `column`, in any letter case. Raises ValueError if twice."""
        found = [i for i, name in enumerate(self.first_row) if name.lower() == column.lower()]
        if len(found) > 1:
            raise ValueError(f"the header has the column {column} twice")
        return found[0] if found else None

    def rows(
        self, *, starts_with_text: bool = False, any_width: bool = False
    ) -> Iterator[list[str]]:
        """The rows below the first, without blank ones, comments and repeats of the first.

        If the first column holds free text, a full row that starts with # is no comment.
        """
        reader, width = self._reader, len(self.first_row)
        lines_done = reader.line_num
        try:
            for row in reader:
                lines_done = reader.line_num
                if len(row) == width and row[0].isdigit():
                    yield row
                    continue
                row = [cell.strip() for cell in row]
                if not any(row) or row[:width] == self.first_row:
                    continue
                if is_comment(row[0]) and not (starts_with_text and len(row) >= width):
                    self.remarks.append(self._last_line.strip())
                else:
                    yield row if any_width else self._fitted(row)
        except csv.Error as error:
            start = self._skipped_lines + lines_done + 1
            raise ValueError(f"{error}; check the quotes on line {start}") from None

    def _fitted(self, row: list[str]) -> list[str]:
        if any(row[(width := len(self.first_row)) :]):
            raise ValueError(f"the row has {len(row)} cells, but the table {width} columns")
        return row[:width]

    def good_rows(
        self, read: Callable[[list[str]], _Read | None], path: Path, *, has_header: bool
    ) -> Iterator[_Read]:
        """What `read` makes of each row. It returns None for a row to pass over.

        A row for which it raises ValueError is left out, and named in one warning at the end.
        If no row is good, that is an error.
        """
        rows = self.rows(any_width=True)
        good, bad, named = 0, 0, list[str]()
        for row in rows if has_header else itertools.chain([self.first_row], rows):
            try:
                result = read(self._fitted(row) if has_header else row)
            except ValueError as error:
                bad += 1
                if bad <= MAX_NAMED_ROWS:
                    named.append(f"line {self.line}: {error}")
                continue
            if result is not None:
                good += 1
                yield result
        if bad:
            causes = "\n  ".join(named + [f"and {bad - len(named)} more"] * (bad > len(named)))
            if not good:
                raise FileError(f"{path}, {causes}")
            message = f"{path}: left out {bad} of {good + bad} rows:\n  {causes}"
            warnings.warn(message, CacheWarning, stacklevel=2)


@contextmanager
def open_table(
    path: Path, starts_table: Callable[[Sequence[str]], bool], expected: str
) -> Iterator[Table]:
    """Open the table that begins at the first row which `starts_table`, given in lower case.

    A ValueError inside the block becomes a FileError that names the file and the current line.
    """
    table = None
    preamble: list[str] = []
    opener = gzip.open if path.suffix == ".gz" else open
    with file_errors("read", path), opener(path, "rt", encoding="utf-8-sig", newline="") as file:
        try:
            while len(preamble) < MAX_PREAMBLE_LINES and (line := file.readline(MAX_LINE_CHARS)):
                for delimiter in DELIMITERS:
                    cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
                    if starts_table([cell.strip().lower() for cell in cells]):
                        table = Table(itertools.chain([line], file), delimiter, preamble)
                        yield table
                        return
                preamble.append(line)
        except UnicodeDecodeError:
            raise FileError(f"{path} is not UTF-8 text; save it as CSV UTF-8") from None
        except (ValueError, csv.Error, EOFError, zlib.error) as error:
            number = table.line if table else len(preamble) + 1
            raise FileError(f"{path}, line {number}: {error}") from None
    raise FileError(f"{path} is not {expected}" if preamble else f"{path} is empty")
