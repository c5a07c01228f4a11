"""The file named by LTTUNE_RECORD: the shapes that a program met, as a valid shapes file.

Recording is a side job of a program that serves. So a file that fails costs one warning, and never
a call.
"""

import atexit
import multiprocessing.util
import os
import threading
import warnings
from collections import Counter, OrderedDict
from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path

from lttune.cache.writing import (
    append_bytes,
    check_writable,
    csv_text,
    has_content,
    locked,
    replace_file,
)
from lttune.core.forks import after_fork
from lttune.core.problem import Problem
from lttune.core.resources import real_path, user_path
from lttune.core.table import open_table, whole_number
from lttune.core.variant import checked_form
from lttune.errors import CacheWarning, FileError

COLUMNS = ("M", "K", "N", "dtype", "op", "cached", "count", "outDtype", "variant")
# Shapes that are counted in memory: every M up to 16,384 on four layers.
MAX_SHAPES = 2**16
_COUNT_AT = COLUMNS.index("count")
# A row without its count.
_Key = tuple[int | str, ...]


def _row(key: _Key, count: int) -> _Key:
    return *key[:_COUNT_AT], count, *key[_COUNT_AT:]


class Recorder:
    """A shape is appended when first met, so that a killed program leaves its shapes behind.

    `save` adds the later calls. Several processes and runs can share a file; their counts add up.
    Making a recorder raises FileError if the file will not do. After that, nothing raises.
    """

    def __init__(self, path: Path) -> None:
        check_writable(path)
        self._path, self._has_warned = real_path(path), False
        self._locked = partial(locked, self._path, "record shapes in")
        self._start_anew()
        self._rewrite()
        after_fork(self._start_anew)

    def _start_anew(self) -> None:
        """Also for a forked child: the counts are its parent's, whose threads may hold the lock."""
        self._lock = threading.Lock()
        # The calls that the file lacks, for each shape, in the order in which they were met.
        self._unsaved: OrderedDict[_Key, int] = OrderedDict()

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
            # The oldest shape makes room, and its count goes to the file with the new one.
            leaving = [self._unsaved.popitem(last=False)] if len(self._unsaved) > MAX_SHAPES else []
        try:
            self._append([_row(*each) for each in [(key, 1), *leaving] if each[1]])
        except FileError as error:
            with self._lock:
                if key in self._unsaved:
                    self._unsaved[key] += 1  # The disk may have room again when we save.
            self._warn(error)

    def _append(self, rows: list[_Key]) -> None:
        with self._locked():
            header = [] if has_content(self._path) else [COLUMNS]
            # A call is waiting, and what a killed program wrote reaches the disk all the same.
            append_bytes(self._path, csv_text([*header, *rows]).encode(), sync=False)

    def _warn(self, error: FileError) -> None:
        if not self._has_warned:
            self._has_warned = True
            message = f"LTTUNE_RECORD: {error}. The recording may lack shapes and calls"
            warnings.warn(message, CacheWarning, stacklevel=1)

    def _read(self) -> Counter[_Key]:
        counts: Counter[_Key] = Counter()
        if has_content(self._path):
            # Files of int8 alone may end with the count.
            headers = [",".join(names).lower() for names in (COLUMNS, COLUMNS[: _COUNT_AT + 1])]
            expected = "a file of recorded shapes; set LTTUNE_RECORD to another name"

            def is_header(cells: Sequence[str]) -> bool:
                return ",".join(cells).rstrip(",") in headers

            with open_table(self._path, is_header, expected) as table:
                for row in table.rows():
                    if len(row) <= _COUNT_AT:
                        raise ValueError("the row is cut short")
                    m, k, n, dtype, op, cached, count, *form = map(str.strip, row)
                    sizes = whole_number("M", m), whole_number("K", k), whole_number("N", n)
                    form += [""] * (len(COLUMNS) - len(row))
                    counts[*sizes, dtype, op, cached, *form] += whole_number("count", count)
        return counts

    def _rewrite(self) -> None:
        with self._lock, self._locked():
            counts = self._read()
            counts += Counter(self._unsaved)
            rows = [_row(key, count) for key, count in sorted(counts.items())]
            replace_file(self._path, csv_text([COLUMNS, *rows]))
            self._unsaved.clear()

    def save(self) -> None:
        """Leave one row for each shape, with all the calls so far."""
        try:
            if self._unsaved:
                self._rewrite()
        except FileError as error:
            self._warn(error)


def _save_when_worker_ends(recorder: Recorder) -> None:
    """A process that multiprocessing forked runs its finalizers, but no atexit function."""
    multiprocessing.util.Finalize(None, recorder.save, exitpriority=0)


@cache
def _recorder(name: str) -> Recorder | None:
    try:
        recorder = Recorder(user_path(name))
    except FileError as error:
        warnings.warn(f"LTTUNE_RECORD: {error}. No shape is recorded", CacheWarning, stacklevel=1)
        return None
    atexit.register(recorder.save)
    _save_when_worker_ends(recorder)
    multiprocessing.util.register_after_fork(recorder, _save_when_worker_ends)
    return recorder


def current_recorder() -> Recorder | None:
    """None if LTTUNE_RECORD is not set, or names a file that will not do."""
    return _recorder(name) if (name := os.environ.get("LTTUNE_RECORD")) else None
