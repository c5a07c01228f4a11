import pytest

from lttune.core.problem import Shape
from lttune.errors import ArgumentError
from lttune.workloads.grids import grid, paddle_ms, parse_list


def test_paddles_37_values_of_m():
    assert " ".join(map(str, paddle_ms())) == (
        "1 2 3 4 8 12 16 32 48 64 96 128 160 192 224 256 320 384 448 512 640 768 896 1024 "
        "2048 3072 4096 5120 6144 7168 8192 12288 16384 20480 24576 28672 32768"
    )
    assert paddle_ms(16, 100) == [16, 32, 48, 64, 96]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("8,1,2", [8, 1, 2]),
        ("16:48:16", [16, 32, 48]),
        ("16:47:16", [16, 32]),
        ("1:3", [1, 2, 3]),
        (" 1, 4 : 8 : 4,4, ", [1, 4, 8]),
        ("131071", [131071]),
    ],
)
def test_lists(text, expected):
    assert parse_list("K", text) == expected


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        *(("M", text, "neither a whole number") for text in ("x", "1.5", "1 2", "1:", "1:2:3:4")),
        *(("M", text, "M must be from 1 to 16777216") for text in ("0", "-4", "16777217")),
        pytest.param("M", "9" * 5000, "M must be from 1", id="5000 digits"),
        ("K", "131072", "could overflow int32"),
        ("N", "4,096", "digit separators"),
        ("N", ",", "the list of N is empty"),
        ("M", "8:1", "stop is below its start"),
        ("M", "1:8:0", "the step of 1:8:0 must be at least 1"),
        ("M", "1:100001", "over 100000 shapes"),
    ],
)
def test_a_bad_list_is_refused(name, text, message):
    with pytest.raises(ArgumentError, match=message):
        parse_list(name, text)


def test_a_grid_has_every_m_on_each_distinct_layer():
    expected = [Shape(1, 8, 16), Shape(2, 8, 16), Shape(1, 16, 8), Shape(2, 16, 8)]
    assert grid([1, 2], [(8, 16), (16, 8), (8, 16)]) == expected


def test_a_huge_grid_is_refused_before_it_is_built():
    with pytest.raises(ArgumentError, match="over 100000 shapes"):
        grid(range(1, 1001), ((k, n) for k in range(1, 10**5) for n in range(1, 10**5)))
