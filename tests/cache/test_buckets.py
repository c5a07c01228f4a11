import pytest

from lttune.cache.buckets import ANY_M, Reach, bucket, reaches
from lttune.core.problem import Shape

LAYER = frozenset([(512, 1024)])


@pytest.mark.parametrize(("size", "top"), [(1, 32), (32, 32), (33, 64), (64, 64), (4097, 8192)])
def test_bucket(size, top):
    assert bucket(size) == top


@pytest.mark.parametrize(
    "expected",
    [
        {100: (1, ANY_M)},
        {1: (1, 32), 32: (1, 32), 48: (33, 64), 200: (33, ANY_M), 256: (33, ANY_M)},
        {64: (1, 64), 96: (65, 128), 128: (65, 128), 256: (129, ANY_M)},
        {64: (1, 64), 2 * ANY_M: (65, 2 * ANY_M)},
    ],
)
def test_a_row_reaches_every_bucket_that_it_can_fill(expected):
    found = reaches(Shape(m, 512, 1024) for m in expected)
    assert found == {Shape(m, 512, 1024): Reach(*ends, LAYER) for m, ends in expected.items()}


def test_layers_of_one_bucket_reach_each_other():
    shapes = Shape(1, 512, 1024), Shape(1, 500, 600), Shape(1, 513, 1024)
    found, shared = reaches(shapes), {(512, 1024), (500, 600)}
    assert [found[shape].layers for shape in shapes] == [shared, shared, {(513, 1024)}]


@pytest.mark.parametrize(
    ("checked_for", "expected"),
    [
        (str(Reach(33, 64, LAYER)), True),
        ("M=1..128 500x600 512x1024 workspace=4MiB", True),
        ("M=1..128 512x1024", False),  # Checked within 32 MiB, by an older lttune.
        ("M=34..64 512x1024 workspace=4MiB", False),
        ("M=33..63 512x1024 workspace=4MiB", False),
        ("M=33..64 512x10240 workspace=4MiB", False),
        ("", False),
    ],
)
def test_is_within(checked_for, expected):
    assert Reach(33, 64, LAYER).is_within(checked_for) is expected


def test_a_reach_falls_into_buckets():
    ends = [(part.low_m, part.high_m) for part in Reach(1, 256, LAYER).buckets()]
    assert ends == [(1, 32), (33, 64), (65, 128), (129, 256)]
    assert Reach(65, 128, LAYER).buckets() == [Reach(65, 128, LAYER)]


def test_probes_cover_a_short_range_whole():
    assert Reach(1, 32, LAYER).probes() == [Shape(m, 512, 1024) for m in range(32, 0, -1)]


def test_probes_sample_a_long_range():
    ms = {shape.m for shape in Reach(65, ANY_M, LAYER).probes()}
    assert (min(ms), max(ms)) == (65, ANY_M)
    assert {66, 128, 4096} <= ms
    assert len(ms) < 64
