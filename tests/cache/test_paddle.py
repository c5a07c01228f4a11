import random
import re
from dataclasses import replace

import pytest

import lttune
from lttune.cache.buckets import reaches
from lttune.cache.entry import Role, Source
from lttune.cache.lookup import Cache
from lttune.cache.paddle import cautions, gain, paddle_rows, write_paddle
from lttune.core.plan import KernelPlan, LtPlan
from lttune.errors import ArgumentError, FileError
from tests.cache.samples import A100, FORMAT_1, H100, LATE, PADDLE_TEXT, entry
from tests.paddle.reader import PaddleReader

LAYERS = (512, 1024), (500, 600), (64, 64)


def row(*sizes, **fields):
    checked_for = "M=1..1048576 512x1024 workspace=4MiB"
    return entry(*sizes, **{"role": Role.PADDLE, "checked_for": checked_for} | fields)


def random_rows(seed):
    """Shuffled rows, each with a plan of its own."""
    rng = random.Random(seed)
    shapes = [(m, *layer) for layer in LAYERS for m in rng.sample(range(1, 200), 5)]
    rng.shuffle(shapes)
    return [
        row(*shape, plan=LtPlan(i, 1, 2, 15, -1, 4, 23), time_ms=10 ** rng.uniform(-7, 3))
        for i, shape in enumerate(shapes)
    ]


@pytest.mark.parametrize("seed", range(5))
def test_paddle_picks_the_row_that_we_do(path, seed):
    rows = paddle_rows(random_rows(seed))
    write_paddle(rows, path)
    reader, cache = PaddleReader(path), Cache(rows)
    for layer in LAYERS:
        for m in range(1, 260):
            assert reader.row_for(m, *layer) == cache.lookup(m, *layer).plan


@pytest.mark.parametrize("seed", range(5))
def test_paddle_runs_no_row_outside_its_reach(path, seed):
    rows = random_rows(seed)
    write_paddle(paddle_rows(rows), path)
    reader, by_shape = PaddleReader(path), reaches(r.problem.shape for r in rows)
    reach_of = {r.plan: by_shape[r.problem.shape] for r in rows}
    for layer in LAYERS:
        for m in (*range(1, 260), 100_000):
            for reach in map(reach_of.get, reader.possible_plans(m, *layer)):
                assert reach.low_m <= m <= reach.high_m
                assert layer in reach.layers


def test_a_bucket_gets_the_row_of_its_largest_m_alone():
    rows = [row(m) for m in (16, 1, 32, 48, 100, 96)]
    assert [kept.m for kept in paddle_rows(rows)] == [32, 48, 100]


def test_the_gain_counts_only_the_rows_that_paddle_runs():
    rows = [row(1, default_time_ms=0.09), row(32, default_time_ms=0.01)]
    assert gain(paddle_rows([*rows, row(64, default_time_ms=0.04)])) == pytest.approx(2)
    assert gain([row(1)]) is None


def test_paddles_own_file_comes_back_unchanged(path):
    text = PADDLE_TEXT.replace("\n64,", "\n2,")  # Both rows are now in one bucket.
    path.write_text(text)
    write_paddle(paddle_rows(lttune.load(path)), path)
    assert path.read_bytes() == text.encode()


def test_only_the_newest_int8_rows_that_twelve_columns_hold_are_taken():
    newer = row(1, tuned_at=LATE)
    others = [
        row(1),
        entry(2),
        row(3, plan=LtPlan(39, cluster_shape=3)),
        row(4, plan=LtPlan(39, inner_shape=1)),
        row(5, plan=KernelPlan.of("decode")),
        row(6, kind=("gemm", "float16", "float16")),
    ]
    assert paddle_rows([newer, *others]) == [newer]


def test_machines_are_never_mixed():
    rows = [row(1), row(2, origin=A100)]
    with pytest.raises(ArgumentError, match="several machines"):
        paddle_rows(rows)
    assert paddle_rows(rows, gpu="A100") == rows[1:]


@pytest.mark.parametrize(
    ("content", "rows", "message"),
    [
        (FORMAT_1.read_text(), [row()], "not a Paddle file"),
        ("my notes\n", [row()], "not a Paddle file"),
        ("1,2,3,4,5\n", [row()], "not a Paddle file"),
        (PADDLE_TEXT, [], "nothing to write"),
    ],
    ids=["cache", "notes", "numbers", "no rows"],
)
def test_a_refused_export_harms_no_file(path, content, rows, message):
    path.write_text(content)
    with pytest.raises(FileError, match=message):
        write_paddle(rows, path)
    assert path.read_text() == content


def test_sound_rows_need_no_caution():
    assert cautions([row(1, default_time_ms=0.00995), row(2, default_time_ms=0.02)]) == []


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([row(1), row(2, default_time_ms=0.008)], r"^1 of 2 .* slower .* 1\.25 times \(gemm M=2 "),
        ([row(1), row(1, 500, 600)], "^2 of 2 .* never checked .* 500x600 512x1024.*lttune tune"),
        ([row(origin=replace(H100, source=Source.REPLAYED))], "replayed .* do not deploy"),
    ],
)
def test_cautions(rows, message):
    (caution,) = cautions(rows)
    assert re.search(message, caution)
