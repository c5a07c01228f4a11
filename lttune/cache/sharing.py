"""What lets several processes, and several users, write one file."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import lock_descriptor, unlock_descriptor

from lttune.core.forks import after_fork
from lttune.errors import FileError

# A lock holds no data, and a cache is often opened to the team only after its lock was made. So
# anyone may take the lock, and the cache's own mode says who may write.
_LOCK_MODE = 0o666
# In a shared folder, someone else may have put a link or a pipe under the lock's name.
_CAUTION = getattr(os, "O_NOFOLLOW", 0) | getattr(os, "O_NONBLOCK", 0)

_open_locks: set[int] = set()


def _open_lock(path: Path) -> int:
    """filelock's own FileLock refuses a lock file in /tmp that we do not own."""
    try:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, _LOCK_MODE)
    except FileExistsError:
        try:
            return os.open(path, os.O_RDWR | _CAUTION)
        except PermissionError as error:
            remedy = "its owner must run `chmod a+rw` on it"
            raise FileError(f"cannot take the lock {path}: permission denied; {remedy}") from error
    # This undoes the umask, where the system and the disk have modes.
    with suppress(AttributeError, OSError):
        os.fchmod(descriptor, _LOCK_MODE)
    return descriptor


@contextmanager
def holding(lock: Path) -> Iterator[None]:
    """Wait for a lock file, and hold it. The system frees the lock of a process that is killed."""
    descriptor = _open_lock(lock)
    _open_locks.add(descriptor)
    try:
        lock_descriptor(descriptor)
        try:
            yield
        finally:
            unlock_descriptor(descriptor)
    finally:
        _open_locks.discard(descriptor)
        os.close(descriptor)


def _close_inherited_locks() -> None:
    """A forked child shares the locks of its parent's threads, and could outlive them."""
    while _open_locks:
        os.close(_open_locks.pop())


after_fork(_close_inherited_locks)


def copy_access(source: Path, target: Path) -> None:
    """Give `target` the owner, group, mode and access list of `source`. Raises OSError."""
    wanted, has = source.stat(), target.stat()
    if (wanted.st_uid, wanted.st_gid) != (has.st_uid, has.st_gid):
        os.chown(target, wanted.st_uid, wanted.st_gid, follow_symlinks=False)
    shutil.copystat(source, target)
