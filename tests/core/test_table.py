import gzip

import pytest

from lttune.core.table import escaped, open_table, real_number, unescaped, whole_number
from lttune.errors import FileError

CLEAN = "K,N\n1,2\n3,4\n"


def opened(path):
    return open_table(path, lambda cells: {"k", "n"} <= set(cells), "a table of K and N")


@pytest.fixture
def read(tmp_path):
    def numbers(content, name="table.csv"):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        with opened(path) as table:
            at = {column: table.position(column) for column in "KN"}
            return [[whole_number(c, row[i]) for c, i in at.items()] for row in table.rows()]

    return numbers


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.rstrip(),
        "\ufeff" + CLEAN,
        *(CLEAN.replace("\n", end) for end in ("\r\n", "\r", ",\n", "\n\n", "\n ,\n")),
        *(CLEAN.replace(",", delimiter) for delimiter in (";", "\t", "|", ", ", " , ")),
        "n,k\n2,1\n4,3\n",
        '"K","N"\n"1","2"\n"3","4"\n',
        "My layers\n\n" + CLEAN,
        "sep=;\nK;N\n1,0;2\n3;4\n",
        "K,N\n1,2\n# a comment, with, commas\n#5,6\n3,4\n",
        "K,N\n1,2\nK,N\n3,4\n",
        'K,N,note\n1,2,"two\nlines"\n3,4,5" wide\n',
    ],
)
def test_a_table_reads_the_same_however_it_was_saved(read, text):
    assert read(text) == [[1, 2], [3, 4]]


def test_gzip(read):
    assert read(gzip.compress(CLEAN.encode()), "table.csv.gz") == [[1, 2], [3, 4]]
    with pytest.raises(FileError, match="ended before"):
        read(gzip.compress(CLEAN.encode())[:-6], "table.csv.gz")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "table.csv is empty"),
        ("1,2\n", "is not a table of K and N"),
        (CLEAN.encode("utf-16"), "is not UTF-8 text; save it as CSV UTF-8"),
        ("K,N,k\n1,2,3\n", "line 1: the header has the column K twice"),
        ("Title\nK,N\n1,2\n3,x\n", "line 4: N is 'x', not a whole number"),
        ("K,N\n4,096,2\n", "line 2: the row has 3 cells, but the table 2 columns"),
        *((f"K,N\n{cell},2\n", f"line 2: K is '{cell}'") for cell in ("#N/A", "#DIV/0!", "#REF!")),
        ('K,N,note\n1,2,"open\n3,4,x\n', "check the quotes on line 2"),
        ('K,N,note\n1,2,x\n3,4,"open\n5,6,"again\n', "check the quotes on line 3"),
    ],
)
def test_a_bad_table_gets_a_message_with_the_cause(read, content, message):
    with pytest.raises(FileError, match=message):
        read(content)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(FileError, match=r"cannot read .*gone\.csv"), opened(tmp_path / "gone.csv"):
        pass


@pytest.mark.parametrize("cell", ["4096", " 4096 ", "+4096", "4096.0", "4096,00", "4.096E+03"])
def test_whole_numbers(cell):
    assert whole_number("K", cell) == 4096


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        *((cell, "digit separators") for cell in ("4,096", "4.096", "4.000", "4 096", "4'096")),
        *((cell, "not a whole number") for cell in ("1.5", "nan", "inf", "4k")),
        (" ", "K is empty"),
    ],
)
def test_a_doubtful_whole_number_is_refused(cell, message):
    with pytest.raises(ValueError, match=message):
        whole_number("K", cell)


@pytest.mark.parametrize("cell", ["0.025", "0,025", " .025 ", "2.5E-02"])
def test_real_numbers(cell):
    assert real_number("time", cell) == 0.025


@pytest.mark.parametrize("cell", ["", "nan", "inf", "-1", "1,234.5", "3 ms"])
def test_a_bad_real_number_is_refused(cell):
    with pytest.raises(ValueError, match=f"time is '{cell}'"):
        real_number("time", cell)


@pytest.mark.parametrize(
    ("text", "cell"),
    [
        *((text, f"'{text}") for text in ("=1+1", "+5% faster", "- todo", "@sam", "\t=A1", "'=A1")),
        *((text, text) for text in ("", "-1", "+2.5", "a=b", "'quoted'")),
    ],
)
def test_text_is_kept_from_becoming_a_formula(text, cell):
    assert escaped(text) == cell
    assert unescaped(cell) == text
