"""Replacing several files of a folder in one step.

The folder itself stays, since it may be a mount point or somebody's current directory. Each name
first becomes a link that leads, through one switch, to its old file. One rename turns the switch to
the new files, and these then take the links' places. So the names show all of the old files or all
of the new ones at every moment. No file is written to, so a mapped or linked one keeps its bytes.
"""

import fcntl
import os
import re
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

WORKSPACE = ".lttune-saving"
_SWITCH = Path(WORKSPACE, "current")


@contextmanager
def replacing(folder: Path, outdated: re.Pattern[str], essential: str) -> Iterator[Path]:
    """Give an empty folder, whose files then enter `folder` as the `outdated` ones leave it.

    Nothing changes unless `essential` is written: the file without which no reader uses the others.
    """
    folder.mkdir(parents=True, exist_ok=True)
    with _alone_in(folder):
        _settle(folder, essential)  # What a killed process left.
        try:
            (new := folder / WORKSPACE / "new").mkdir(parents=True)
            yield new
            if (new / essential).exists():
                leaving = filter(outdated.fullmatch, _names(folder))
                _switch(folder, {*leaving, *_names(new)}, essential)
        finally:
            _settle(folder, essential)


@contextmanager
def _alone_in(folder: Path) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with suppress(OSError):  # Some network file systems lock no folders.
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def _switch(folder: Path, names: set[str], essential: str) -> None:
    work = folder / WORKSPACE
    present = sorted(name for name in names if os.path.lexists(folder / name))
    for name in present:
        if (folder / name).is_dir():
            raise IsADirectoryError(f"its {name} is a folder")
    _flush(*(work / "new").iterdir(), work / "new")
    try:
        (work / "old").mkdir()
        for name in present:
            if (folder / name).is_symlink():
                (work / "old" / name).symlink_to(folder.absolute() / (folder / name).readlink())
            else:
                (work / "old" / name).hardlink_to(folder / name)
        (folder / _SWITCH).symlink_to("old")
    except OSError:
        _move(folder, sorted(present, key=lambda name: name != essential))
        return
    _flush(work / "old", work)
    for name in sorted(names):
        _link(work, folder / name, _SWITCH / name)
    _flush(folder)
    _link(work, folder / _SWITCH, Path("new"))
    _flush(work)


def _link(work: Path, path: Path, target: Path) -> None:
    (work / "link").symlink_to(target)
    (work / "link").replace(path)


def _move(folder: Path, present: list[str]) -> None:
    """For a file system without links. A reader finds no essential file until the others are in."""
    work = folder / WORKSPACE
    (work / "aside").mkdir()
    for name in present:
        (folder / name).replace(work / "aside" / name)
    (work / "new").replace(work / "decided")


def _settle(folder: Path, essential: str) -> None:
    """Finish a replacement that was decided, or undo one that was not."""
    if not (work := folder / WORKSPACE).exists():
        return
    for path in list(folder.iterdir()):
        if path.is_symlink() and path.readlink() == _SWITCH / path.name:
            if os.path.lexists(shown := folder / _SWITCH / path.name):
                shown.replace(path)
            else:
                path.unlink()
    waiting = work / ("decided" if (work / "decided").exists() else "aside")
    for name in sorted(_names(waiting), key=lambda name: name == essential):
        (waiting / name).replace(folder / name)
    _flush(folder)
    # Half deleted, it would be misread. And NFS keeps the folder of a file that is still mapped.
    work.replace(f"{work}-{uuid.uuid4().hex}")
    for spent in folder.glob(f"{WORKSPACE}-*"):
        shutil.rmtree(spent, ignore_errors=True)


def _names(folder: Path) -> list[str]:
    return [path.name for path in folder.iterdir()] if folder.exists() else []


def _flush(*paths: Path) -> None:
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        except OSError:
            if not path.is_dir():  # Not every file system flushes folders.
                raise
        finally:
            os.close(descriptor)
