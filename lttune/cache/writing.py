"""Writing a cache so that no finished row is lost and no other file is harmed."""

import csv
import glob
import os
import shutil
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

from filelock import FileLock

from lttune.cache.columns import COLUMNS, Cell, to_cells
from lttune.cache.entry import Entry
from lttune.cache.lookup import newest
from lttune.cache.reading import Contents, read
from lttune.core.table import escaped
from lttune.errors import CacheWarning, FileError, file_errors


def csv_text(rows: Iterable[Iterable[Cell]]) -> str:
    # Before Python 3.13 the writer quotes only those line breaks that are in its terminator, and a
    # bare carriage return in a cell would end the row. So it gets both, and we drop one.
    lines: list[str] = []
    csv.writer(SimpleNamespace(write=lines.append), lineterminator="\r\n").writerows(
        [escaped(cell) if isinstance(cell, str) else cell for cell in row] for row in rows
    )
    return "".join(line.removesuffix("\r\n") + "\n" for line in lines)


def has_content(path: Path) -> bool:
    with file_errors("read", path):
        return path.exists() and (path.is_dir() or path.stat().st_size > 0)


def check_writable(path: Path) -> None:
    """Fail now, and not after the work whose result should go to `path`."""
    with file_errors("write", path):
        folder = path.resolve().parent
        if not folder.is_dir():
            raise FileError(f"cannot write {path}: the folder {path.parent} does not exist")
        if path.exists() and not path.is_file():
            raise FileError(f"cannot write {path}: it is not a regular file")
        if not os.access(folder, os.W_OK) or (path.exists() and not os.access(path, os.W_OK)):
            raise FileError(f"cannot write {path}: permission denied")


def replace_file(path: Path, text: str) -> None:
    """Give `path` new content in one step: a reader sees the old file or the new."""
    target = path.resolve()
    draft = target.with_name(f".{target.name}.lttune-{os.getpid()}.tmp")
    with file_errors("write", path):
        try:
            draft.unlink(missing_ok=True)
            append_bytes(draft, text.encode())
            if target.exists():
                shutil.copymode(target, draft)
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)


def append_bytes(path: Path, content: bytes) -> None:
    """Add all of `content` or, if the disk is full, none. It is on the disk when this returns."""
    with path.open("ab", buffering=0) as file:
        size = file.tell()
        try:
            while content:
                content = content[file.write(content) :]
            os.fsync(file.fileno())
        except BaseException:
            file.truncate(size)
            raise


@contextmanager
def locked(path: Path, action: str = "write") -> Iterator[None]:
    """Keep other writers out. The system frees the lock of one that is killed."""
    with file_errors(action, path), FileLock(f"{path.resolve()}.lock"):
        yield


def _rows(entries: Iterable[Entry], columns: Sequence[str]) -> list[list[Cell]]:
    return [[cells.get(name) for name in columns] for cells in map(to_cells, entries)]


class CacheFile:
    """A cache on disk. Rows are appended as they come; `tidy` drops the superseded ones."""

    def __init__(self, path: Path) -> None:
        check_writable(path)
        if path.suffix == ".gz":
            raise FileError(f"cannot write {path}: a cache is plain text, so leave out the .gz")
        self.path = path
        self._columns: Sequence[str] = ()  # Unknown until the file has been read.

    def tidy(self) -> list[Entry]:
        """Create the file, or rewrite it in the canonical form, and return its entries."""
        with locked(self.path):
            return self._rewrite()

    def append(self, entries: Iterable[Entry]) -> None:
        """Add rows. They are on the disk when this returns."""
        with locked(self.path):
            if not self._takes_rows():
                self._rewrite()
            append_bytes(self.path, csv_text(_rows(entries, self._columns)).encode())

    def _takes_rows(self) -> bool:
        """Since our last write, a spreadsheet may have saved the file, or a writer been killed."""
        if not self._columns or not has_content(self.path):
            return False
        header = csv_text([self._columns]).encode()
        with self.path.open("rb") as file:
            same_header = file.read(len(header)) == header
            file.seek(-1, os.SEEK_END)
            return same_header and file.read() == b"\n"

    def _rewrite(self) -> list[Entry]:
        contents = self._read()
        for remark in contents.remarks:
            message = f"{self.path}: a cache holds only rows, so this line is left out: {remark}"
            warnings.warn(message, CacheWarning, stacklevel=3)
        entries = sorted(newest(contents.entries), key=_file_order)
        self._columns = (*COLUMNS, *contents.extra_columns)
        # Under the lock, any draft is that of a writer that was killed.
        target = self.path.resolve()
        for draft in target.parent.glob(f".{glob.escape(target.name)}.lttune-*.tmp"):
            draft.unlink()
        replace_file(self.path, csv_text([self._columns, *_rows(entries, self._columns)]))
        return entries

    def _read(self) -> Contents:
        if not has_content(self.path):
            return Contents([], is_ours=True)
        remedy = "It was left as it is; choose another output file"
        try:
            contents = read(self.path)
        except FileError as error:
            raise FileError(f"{error}. {remedy}") from None
        if not contents.is_ours:
            raise FileError(f"{self.path} is a Paddle file, not an lttune cache. {remedy}")
        return contents


def _file_order(entry: Entry) -> tuple[str | int, ...]:
    origin, problem = entry.origin, entry.problem
    kind = problem.op, problem.dtype, problem.out_dtype, problem.variant, entry.role
    return origin.gpu, origin.cublaslt, *kind, problem.k, problem.n, problem.m
