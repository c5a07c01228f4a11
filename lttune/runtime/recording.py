"""The file named by LTTUNE_RECORD: the shapes that a program met, as a valid shapes file."""

import atexit
import os
import threading
import warnings
from collections import Counter
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path

from lttune.cache.writing import check_writable, csv_text, has_content, locked, replace_file
from lttune.core.problem import Problem
from lttune.core.resources import real_path
from lttune.core.table import open_table, whole_number
from lttune.core.variant import checked_form
from lttune.errors import CacheWarning, FileError

COLUMNS = ("M", "K", "N", "dtype", "op", "cached", "count", "outDtype", "variant")
_COUNT_AT = COLUMNS.index("count")
# A row without its count.
_Key = tuple[int | str, ...]


def _row(key: _Key, count: int) -> _Key:
    return *key[:_COUNT_AT], count, *key[_COUNT_AT:]


class Recorder:
    """A shape is appended when first met, so that a killed program leaves its shapes behind.

    `save` adds the later calls. Several processes and runs can share a file; their counts add up.
    """

    def __init__(self, path: Path) -> None:
        check_writable(path)
        self._path, self._lock = real_path(path), threading.Lock()
        self._locked = partial(locked, self._path, "record shapes in")
        self._unsaved: dict[_Key, int] = {}
        self.save()

    def counter(self, p: Problem, cached: bool) -> Callable[[], None]:
        """Return the function to call on each launch of this shape."""
        dtype, *form = checked_form(p.dtype, p.out_dtype, p.variant)
        return partial(self._count, (p.m, p.k, p.n, dtype, p.op, "yes" if cached else "no", *form))

    def _count(self, key: _Key) -> None:
        with self._lock:
            if key in self._unsaved:
                self._unsaved[key] += 1
                return
            self._unsaved[key] = 0
            with self._locked(), self._path.open("a", encoding="utf-8", newline="") as file:
                file.write(csv_text([COLUMNS] * (not file.tell()) + [_row(key, 1)]))

    def _read(self) -> Counter[_Key]:
        counts: Counter[_Key] = Counter()
        if has_content(self._path):
            header = [column.lower() for column in COLUMNS]
            headers = header, header[: _COUNT_AT + 1]  # Files of int8 alone may end with the count.
            expected = "a file of recorded shapes; set LTTUNE_RECORD to another name"
            with open_table(self._path, lambda cells: list(cells) in headers, expected) as table:
                for row in table.rows():
                    if len(row) <= _COUNT_AT:
                        raise ValueError("the row is cut short")
                    m, k, n, dtype, op, cached, count, *form = row
                    sizes = whole_number("M", m), whole_number("K", k), whole_number("N", n)
                    form += [""] * (len(COLUMNS) - len(row))
                    counts[*sizes, dtype, op, cached, *form] += whole_number("count", count)
        return counts

    def save(self) -> None:
        with self._lock, self._locked():
            counts = self._read()
            counts.update(self._unsaved)
            rows = [_row(key, count) for key, count in sorted(counts.items())]
            replace_file(self._path, csv_text([COLUMNS, *rows]))
            self._unsaved = dict.fromkeys(self._unsaved, 0)


@cache
def _recorder(name: str) -> Recorder:
    recorder = Recorder(Path(name))

    @atexit.register
    def save() -> None:
        try:
            recorder.save()
        except FileError as error:
            warnings.warn(str(error), CacheWarning, stacklevel=1)

    return recorder


def current_recorder() -> Recorder | None:
    return _recorder(name) if (name := os.environ.get("LTTUNE_RECORD")) else None
