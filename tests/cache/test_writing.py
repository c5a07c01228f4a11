import errno
import os
from concurrent.futures import ThreadPoolExecutor

import pandas as pd
import pytest

from lttune.cache.columns import COLUMNS
from lttune.cache.reading import read
from lttune.cache.writing import CacheFile
from lttune.errors import CacheWarning, FileError
from tests.cache.samples import (
    A100,
    FORMAT_1,
    LATE,
    PADDLE_TEXT,
    entry,
    read_rows,
    write_cache,
    write_rows,
)


def test_tidy_starts_a_cache_with_its_header(path):
    assert CacheFile(path).tidy() == []
    assert read_rows(path) == [list(COLUMNS)]


def test_tidy_sorts_and_drops_only_superseded_rows(path):
    rows = [entry(8, tuned_at=LATE), entry(8), entry(2), entry(8, origin=A100)]
    assert read(write_cache(path, rows)).entries == rows
    assert CacheFile(path).tidy() == read(path).entries == [rows[3], rows[2], rows[0]]


def test_a_spreadsheets_copy_is_rewritten_to_the_original_bytes(path):
    CacheFile(write_rows(path, [row[::-1] for row in read_rows()], delimiter=";")).tidy()
    assert path.read_text() == FORMAT_1.read_text()


@pytest.mark.parametrize(
    ("note", "written"),
    [
        *((note, note) for note in ('a, "b"; c', "模型 é", "-1.5", "007")),
        *((note, f"'{note}") for note in ("=1+1", "+5% faster", "- redo", "@sam")),
    ],
)
def test_unknown_columns_survive_as_text(path, note, written):
    header, first, *_ = read_rows()
    file = CacheFile(write_rows(path, [[note, *header, "by"], [note, *first, "me"]]))
    for _ in range(2):
        assert file.tidy()[0].extra == ((note, note), ("by", "me"))
        assert read_rows(path) == [[*header, written, "by"], [*first, written, "me"]]
    file.append([entry()])
    assert read(path).entries[1] == entry(extra=((note, ""), ("by", "")))


@pytest.mark.parametrize("note", ["a\rb", "a\r\nb", "a\nb", "a\r", "a\r\n", '\r"\r', "a\u2028b"])
def test_line_breaks_in_an_unknown_column_survive(path, note):
    header, *rows = read_rows()
    table = [[*header, "my\rnote"], *([*row, note] for row in rows)]
    file = CacheFile(write_rows(path, table))
    for _ in range(2):
        file.tidy()
        assert read_rows(path) == table
    file.append([entry(extra=(("my\rnote", note),))])
    assert {e.extra for e in read(path).entries} == {(("my\rnote", note),)}


def test_the_unnamed_index_of_pandas_survives(path):
    pd.read_csv(FORMAT_1).to_csv(path)
    CacheFile(path).tidy()
    assert [e.extra for e in read(path).entries] == [(("column 1", str(i)),) for i in range(9)]


def test_titles_and_comments_are_not_dropped_silently(path):
    path.write_text(f"Our fleet,,\n\n{FORMAT_1.read_text()}# redo in May\n")
    with pytest.warns(CacheWarning) as caught:
        CacheFile(path).tidy()
    assert [str(w.message).rpartition(": ")[2] for w in caught] == ["Our fleet", "# redo in May"]
    assert path.read_text() == FORMAT_1.read_text()


def test_appending_after_a_spreadsheet_saved_the_file(path):
    file = CacheFile(path)
    file.tidy()
    write_rows(path, read_rows(), delimiter=";")
    file.append([entry()])
    assert read(path).entries == [*read(FORMAT_1).entries, entry()]


def test_appending_after_another_writer_was_killed(path):
    file = CacheFile(write_cache(path, [entry(1)]))
    file.tidy()
    path.write_text(path.read_text() + "2,512,10")
    with pytest.warns(CacheWarning, match="cut short"):
        file.append([entry(3)])
    assert read(path).entries == [entry(1), entry(3)]


def test_concurrent_writers_lose_no_row(path):
    def write(m):
        file = CacheFile(path)
        file.append([entry(m)])
        file.tidy()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write, range(1, 13)))
    assert read(path).entries == [entry(m) for m in range(1, 13)]


@pytest.mark.parametrize(
    "content",
    [
        b"my notes\n",
        b"M,K,N\n1,2,3\n",
        PADDLE_TEXT.encode(),
        FORMAT_1.read_text().encode("utf-16"),
        FORMAT_1.read_bytes().replace(b",1\n", b",2\n"),
        FORMAT_1.read_bytes().replace(b"\n64,", b"\n#REF!,"),
    ],
    ids=["notes", "shapes", "paddle", "utf-16", "newer format", "damaged"],
)
@pytest.mark.parametrize("write", [CacheFile.tidy, lambda file: file.append([entry()])])
def test_a_file_that_is_not_a_sound_cache_is_left_alone(path, content, write):
    path.write_bytes(content)
    with pytest.raises(FileError, match="It was left as it is"):
        write(CacheFile(path))
    assert path.read_bytes() == content


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("no/cache.csv", "does not exist"),
        (".", "not a regular file"),
        ("cache.csv.gz", "leave out the .gz"),
        pytest.param("x" * 300, "too long", id="long name"),
    ],
)
def test_an_unusable_path_fails_before_any_work(tmp_path, name, message):
    with pytest.raises(FileError, match=message):
        CacheFile(tmp_path / name)


def test_a_full_disk_leaves_the_old_file_and_no_draft(path, monkeypatch):
    def fail(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    before = write_cache(path, [entry(2), entry(1)]).read_bytes()
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(FileError, match=r"cannot write .*No space left"):
        CacheFile(path).tidy()
    assert path.read_bytes() == before
    assert not list(path.parent.glob("*.tmp"))


def test_a_link_and_the_files_mode_are_kept(path):
    write_cache(path, [entry(2), entry(1)]).chmod(0o640)
    link = path.with_name("link.csv")
    link.symlink_to(path)
    CacheFile(link).tidy()
    assert link.is_symlink()
    assert path.stat().st_mode & 0o777 == 0o640
    assert read(path).entries == [entry(1), entry(2)]


@pytest.mark.filterwarnings("ignore:.*cut short")
def test_a_reader_sees_whole_rows_wherever_an_append_has_got_to(path):
    rows = [entry(1), entry(20, time_ms=0.125), entry(300, checked_for="M=1..32 512x1024")]
    first_end = len(write_cache(path, rows[:1]).read_bytes())
    whole = write_cache(path, rows[1:]).read_bytes()
    for end in range(first_end, len(whole)):
        path.write_bytes(whole[:end])
        complete = whole[: end + 1].count(b"\n") - 1
        assert read(path).entries == rows[:complete]


def test_a_killed_writers_draft_is_removed(path):
    path.with_name(f".{path.name}.lttune-123.tmp").write_text("M,K")
    CacheFile(path).tidy()
    assert not list(path.parent.glob("*.tmp"))


def test_appending_never_reads_the_rows_again(path, monkeypatch):
    file = CacheFile(path)
    file.tidy()
    monkeypatch.delattr("lttune.cache.writing.read")
    for m in (1, 2, 3):
        file.append([entry(m)])
    assert read(path).entries == [entry(1), entry(2), entry(3)]
