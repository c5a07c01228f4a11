import itertools
import os
import re
import sys
from pathlib import Path

import pytest

from lttune.core.folders import replacing

OLD = {"config": "old", "part-1": "old 1", "part-2": "old 2", "tokenizer": "kept"}
NEW = {"config": "new", "part-2": "new 2", "part-3": "new 3", "tokenizer": "kept"}
CHANGES = {"os.link", "os.mkdir", "os.remove", "os.rename", "os.rmdir", "os.symlink", "open"}


def shown(folder):
    return {path.name: path.read_text() for path in folder.iterdir() if path.is_file()}


def filled(folder, with_links=False):
    """With links, it is like a snapshot in the hub's cache."""
    (folder / "blobs").mkdir(parents=True)
    (folder / "model").mkdir()
    for name, text in OLD.items():
        (folder / ("blobs" if with_links else "model") / name).write_text(text)
        if with_links:
            (folder / "model" / name).symlink_to(f"../blobs/{name}")
    return folder / "model"


def replace(folder, names=("config", "part-2", "part-3")):
    with replacing(folder, re.compile(r"part-\d"), "config") as new:
        for name in names:
            (new / name).write_text(NEW[name])


def ends_early(folder, step, is_killed, has_links):
    """Replace in a process that is killed, or gets an error, at this one of its system calls."""
    if pid := os.fork():
        return os.waitpid(pid, 0)[1] != 0
    steps = itertools.count()

    def audit(event, _):
        if event == "os.symlink" and not has_links:
            raise PermissionError
        if event in CHANGES and next(steps) == step:
            if is_killed:
                os._exit(1)
            raise OSError("No space left on device")

    try:
        sys.addaudithook(audit)
        replace(folder)
    finally:
        os._exit(next(steps) > step)


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("is_killed", [False, True])
@pytest.mark.parametrize("kind", ["plain", "snapshot", "no links"])
def test_a_folder_shows_the_old_files_or_the_new_wherever_the_work_ends(tmp_path, kind, is_killed):
    seen = []
    for step in itertools.count():
        folder = filled(tmp_path / str(step), kind == "snapshot")
        is_early = ends_early(folder, step, is_killed, kind != "no links")
        files = shown(folder)
        assert files in (OLD, NEW) or (kind == "no links" and "config" not in files)
        replace(folder, names=())  # It tidies up, and changes nothing.
        seen.append(shown(folder))
        assert seen[-1] == files or "config" not in files
        assert sorted(path.name for path in folder.iterdir()) == sorted(seen[-1])
        assert shown(folder.parent / "blobs") == (OLD if kind == "snapshot" else {})
        if not is_early:
            break
    assert OLD in seen and seen[-1] == NEW
    assert all(files in (OLD, NEW) for files in seen)


def test_the_folder_itself_and_open_files_stay(tmp_path, monkeypatch):
    folder = filled(tmp_path)
    (tmp_path / "link").symlink_to(folder)
    monkeypatch.chdir(folder)
    with (folder / "part-2").open() as file:
        for name in Path(), tmp_path / "link":
            replace(name)
            assert shown(Path()) == NEW
        assert file.read() == OLD["part-2"]
    assert (tmp_path / "link").is_symlink()
    assert not any(path.is_symlink() for path in folder.iterdir())
