"""Writing a cache so that no finished row is lost and no other file is harmed."""

import csv
import errno
import glob
import os
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from io import FileIO
from pathlib import Path
from types import SimpleNamespace

from lttune.cache.columns import COLUMNS, Cell, to_cells
from lttune.cache.entry import Entry
from lttune.cache.lookup import newest
from lttune.cache.reading import Contents, read
from lttune.cache.sharing import copy_access, holding
from lttune.core.resources import real_path, user_path
from lttune.core.table import escaped
from lttune.errors import CacheWarning, FileError, file_errors

# The file is another user's; the folder is; a container does not know the file's owner; the file
# alone is mounted in a container; the folder around that mount is read-only.
_CANNOT_SWAP = errno.EPERM, errno.EACCES, errno.EINVAL, errno.EBUSY, errno.EROFS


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


def _lock_of(path: Path) -> Path:
    return Path(f"{real_path(path)}.lock")


def check_writable(path: Path) -> None:
    """Fail now, and not after the work whose result should go to `path`."""
    with file_errors("write", path):
        # `exists` would take a loop of links for a free name.
        with suppress(FileNotFoundError):
            path.stat()
        folder = real_path(path).parent
        if not folder.is_dir():
            raise FileError(f"cannot write {path}: the folder {path.parent} does not exist")
        if path.exists() and not path.is_file():
            raise FileError(f"cannot write {path}: it is not a regular file")
        if path.exists() and not os.access(path, os.W_OK):
            raise FileError(f"cannot write {path}: permission denied")
        if not os.access(folder, os.W_OK) and not (path.exists() and _lock_of(path).exists()):
            raise FileError(f"cannot write {path}: permission denied in the folder {folder}")


def replace_file(path: Path, text: str) -> None:
    """Give `path` new content, in one step if we may. It keeps its owner, group and mode."""
    content = text.encode()
    with file_errors("write", path):
        if not _swap(path, content):
            _overwrite(path, content)


def _swap(path: Path, content: bytes) -> bool:
    """Rename a draft over the file, so that a reader sees the old content or the new.

    Returns False, with nothing changed, if no draft of ours can take its place. Above all, only
    root can make a file that belongs to another user.
    """
    target = real_path(path)
    draft = target.with_name(f".{target.name}.lttune-{os.getpid()}.tmp")
    try:
        draft.unlink(missing_ok=True)
        with draft.open("xb", buffering=0) as file:
            if target.exists():
                copy_access(target, draft)
            _write_all(file, content)
            os.fsync(file.fileno())
        draft.replace(target)
    except OSError as error:
        if error.errno not in _CANNOT_SWAP or not target.exists():
            raise
        return False
    finally:
        with suppress(OSError):
            draft.unlink()
    return True


def _overwrite(path: Path, content: bytes) -> None:
    """Write over the old content. Empty lines, which readers skip, make up any change in size."""
    # The room is taken first, so that a full disk leaves the old content whole.
    append_bytes(path, b"\n" * (len(content) - path.stat().st_size))
    with path.open("r+b", buffering=0) as file:
        _write_all(file, content.ljust(path.stat().st_size, b"\n"))
        file.truncate(len(content))
        os.fsync(file.fileno())


def _write_all(file: FileIO, content: bytes) -> None:
    while content:
        content = content[file.write(content) :]


def append_bytes(path: Path, content: bytes, *, sync: bool = True) -> None:
    """Add all of `content` or, if the disk is full, none. With `sync`, wait for the disk."""
    # In /tmp and its like, Linux refuses another user's file to a mode that would create it.
    with FileIO(path, "r+" if path.exists() else "a") as file:
        size = file.seek(0, os.SEEK_END)
        try:
            _write_all(file, content)
            if sync:
                os.fsync(file.fileno())
        except BaseException:
            file.truncate(size)
            raise


@contextmanager
def locked(path: Path, action: str = "write") -> Iterator[None]:
    """Keep other writers out."""
    with file_errors(action, path), ExitStack() as stack:
        with file_errors("take the lock", lock := _lock_of(path)):
            stack.enter_context(holding(lock))
        yield


def _rows(entries: Iterable[Entry], columns: Sequence[str]) -> list[list[Cell]]:
    return [[cells.get(name) for name in columns] for cells in map(to_cells, entries)]


class CacheFile:
    """A cache on disk. Rows are appended as they come; `tidy` drops the superseded ones."""

    def __init__(self, path: Path) -> None:
        check_writable(path := user_path(path))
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
        entries = sorted(newest(contents.entries), key=_file_order)
        self._columns = (*COLUMNS, *contents.extra_columns)
        # Under the lock, any draft is that of a writer that was killed.
        target = real_path(self.path)
        for draft in target.parent.glob(f".{glob.escape(target.name)}.lttune-*.tmp"):
            with suppress(PermissionError):
                draft.unlink()
        content = csv_text([self._columns, *_rows(entries, self._columns)]).encode()
        if not _swap(self.path, content):
            # A reader, or a crash, can catch an overwrite half done. Order is not worth that.
            if self._may_stay_untidy():
                return entries
            _overwrite(self.path, content)
        for remark in contents.remarks:
            message = f"{self.path}: a cache holds only rows, so this line is left out: {remark}"
            warnings.warn(message, CacheWarning, stacklevel=3)
        return entries

    def _may_stay_untidy(self) -> bool:
        return self._takes_rows()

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
