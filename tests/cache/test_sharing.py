"""One cache and several users. Acting as another user needs root."""

import errno
import os
import signal
import stat
import struct
import tempfile
import threading
from contextlib import contextmanager
from pathlib import Path

import pytest
from filelock import FileLock, Timeout

from lttune.cache.merging import merge
from lttune.cache.reading import read
from lttune.cache.writing import CacheFile, locked, replace_file
from lttune.core.problem import Problem
from lttune.errors import FileError
from lttune.runtime.recording import Recorder
from tests.cache.samples import LATE, entry, read_rows, write_cache, write_rows

OWNER, TEAMMATE, TEAM = 60001, 60002, 60003


@contextmanager
def acting_as(user, groups=(TEAM,)):
    old_groups, old_group, old_umask = os.getgroups(), os.getgid(), os.umask(0o077)
    os.setgroups(groups)
    os.setresgid(user, user, old_group)
    os.setresuid(user, user, 0)
    try:
        yield
    finally:
        os.setresuid(0, 0, 0)
        os.setresgid(old_group, old_group, old_group)
        os.setgroups(old_groups)
        os.umask(old_umask)


def access(path):
    found = path.stat()
    return found.st_uid, found.st_gid, stat.S_IMODE(found.st_mode)


def share(path):
    os.chown(path, OWNER, TEAM)
    path.chmod(0o660)
    return path


@pytest.fixture(params=[0o770, 0o1777, 0o750], ids=["team's", "sticky", "read-only"])
def shared(request):
    """A cache that its owner wrote and then opened to the team, in each kind of folder."""
    # pytest's own folders are closed to other users.
    with tempfile.TemporaryDirectory() as name:
        try:
            os.chown(name, OWNER, TEAM)
        except OSError:
            pytest.skip("acting as other users needs root")
        Path(name).chmod(request.param)
        read(write_cache(Path(name, "first.csv"), [entry(9)]))  # Others may not reach our imports.
        with acting_as(OWNER):
            path = write_cache(Path(name, "cache.csv"), [entry(2), entry(1)])
        yield share(path)


@pytest.mark.parametrize("user", [0, OWNER, TEAMMATE])
def test_any_writer_leaves_the_owner_group_and_mode(shared, user):
    newer = entry(1, tuned_at=LATE)
    with acting_as(user):
        file = CacheFile(shared)
        file.append([newer])
        assert file.tidy() == [newer, entry(2)]
    assert access(shared) == (OWNER, TEAM, 0o660)
    assert not list(shared.parent.glob("*.tmp"))
    with acting_as(OWNER):
        assert CacheFile(shared).tidy() == read(shared).entries == [newer, entry(2)]


def test_a_teammates_sweep_only_appends(shared):
    before = shared.read_bytes()
    with acting_as(TEAMMATE):
        CacheFile(shared).append([entry(3)])
        CacheFile(shared).tidy()
    assert shared.read_bytes().startswith(before)


@pytest.mark.parametrize("quoting", [0, 1], ids=["growing", "shrinking"])
def test_a_teammate_merges_into_a_spreadsheets_copy(shared, quoting):
    write_rows(shared, read_rows(shared) * (1 + quoting), delimiter=";", quoting=quoting)
    other = share(shared.with_name("first.csv"))
    with acting_as(TEAMMATE):
        merge([other], shared)
    clean = write_cache(shared.with_name("clean.csv"), [entry(1), entry(2), entry(9)])
    assert shared.read_bytes() == clean.read_bytes()
    assert access(shared) == (OWNER, TEAM, 0o660)


def test_a_teammates_merge_reaches_a_tidy_cache(shared):
    other = share(shared.with_name("first.csv"))
    with acting_as(TEAMMATE):
        merge([other], shared)
    assert read(shared).entries == [entry(1), entry(2), entry(9)]


def test_a_full_disk_leaves_a_teammate_the_old_file(shared, monkeypatch):
    def fail(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    before = shared.read_bytes()
    monkeypatch.setattr(os, "fsync", fail)
    with acting_as(TEAMMATE), pytest.raises(FileError, match="No space left"):
        replace_file(shared, "x" * 2 * len(before))
    assert shared.read_bytes() == before


def test_a_lock_that_is_closed_to_a_teammate_is_named_with_the_remedy(shared):
    Path(f"{shared}.lock").chmod(0o644)
    before = shared.read_bytes()
    with acting_as(TEAMMATE), pytest.raises(FileError, match=r"csv\.lock.*chmod a\+rw"):
        CacheFile(shared).append([entry(3)])
    assert shared.read_bytes() == before


def test_a_user_who_may_not_write_the_cache_cannot(shared):
    shared.chmod(0o640)
    with acting_as(TEAMMATE), pytest.raises(FileError, match="permission denied"):
        CacheFile(shared)


@pytest.mark.parametrize("user", [0, TEAMMATE])
def test_a_recording_is_shared_alike(shared, user):
    path = shared.with_name("met.csv")
    Recorder(path).counter(Problem(5, 64, 32), False)()
    share(path)
    with acting_as(user):
        recorder = Recorder(path)
        for _ in range(2):
            recorder.counter(Problem(5, 64, 32), False)()
        recorder.save()
    assert path.read_text().splitlines()[1:] == ["5,64,32,int8,gemm,no,3,,"]
    assert access(path) == (OWNER, TEAM, 0o660)


def test_an_access_list_is_kept(path):
    # What `setfacl -m u:TEAMMATE:rw` stores: a version, then tags, permissions and ids.
    rights = (1, 6, -1), (2, 6, TEAMMATE), (4, 0, -1), (16, 6, -1), (32, 0, -1)
    listed = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *right) for right in rights)
    try:
        os.setxattr(write_cache(path, [entry()]), "system.posix_acl_access", listed)
    except OSError:
        pytest.skip("this file system has no access lists")
    CacheFile(path).tidy()
    assert os.getxattr(path, "system.posix_acl_access") == listed


def test_a_rewrite_moves_the_time_of_the_last_change(path):
    os.utime(write_cache(path, [entry()]), (0, 0))
    CacheFile(path).tidy()
    assert path.stat().st_mtime > 0


def test_the_lock_keeps_out_other_writers(path):
    with locked(path), pytest.raises(Timeout):
        FileLock(f"{path}.lock").acquire(blocking=False)


def test_a_lock_that_cannot_be_taken_is_named(path):
    Path(f"{path}.lock").mkdir()
    with pytest.raises(FileError, match=r"cannot take the lock .*cache.csv.lock"):
        CacheFile(path).tidy()


@pytest.mark.filterwarnings("ignore:.*fork.*deadlock")
def test_a_child_does_not_keep_the_lock_of_a_parent_that_died(path):
    def hold():
        with locked(path):
            is_held.set()
            signal.pause()

    reading, writing = os.pipe()
    if not (parent := os.fork()):
        try:
            is_held = threading.Event()
            threading.Thread(target=hold).start()
            is_held.wait()
            if not os.fork():
                signal.signal(signal.SIGALRM, signal.SIG_DFL)
                signal.alarm(20)
                with locked(path):
                    os.write(writing, b"taken")
        finally:
            os._exit(0)
    os.close(writing)
    os.waitpid(parent, 0)
    with os.fdopen(reading) as pipe:
        assert pipe.read() == "taken"
