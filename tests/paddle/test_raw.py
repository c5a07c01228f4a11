"""From a sweep to Paddle's raw cache, as a model of its reader sees it."""

import shlex
from dataclasses import astuple, replace
from pathlib import Path

import pytest
from click.testing import CliRunner

import lttune
from lttune.cache import paddle_raw
from lttune.cache.buckets import ANY_M
from lttune.cache.writing import CacheFile
from lttune.cli import main
from lttune.core.plan import RawAlgorithm
from lttune.tuning.backends.replay import ReplayBackend
from tests.cache.samples import A100, FORMAT_1, PADDLE_TEXT, read_rows, write_cache, write_rows
from tests.paddle.reader import RawReader
from tests.tuning.recordings import DEFAULT, FAST, FASTEST, trial, write_trials

CUDART, RAW, CACHE = 13000, Path(paddle_raw.FILE_NAME), Path("cache.csv")
CLUSTERED = replace(FASTEST, cluster_shape=3)
LAYER = 512, 256


def words(plan):
    return 2**64 - 1, *astuple(plan)[:6], plan.cluster_shape


@pytest.fixture(autouse=True)
def library(tmp_path, monkeypatch):
    """Only a GPU gives an algorithm's words, so here a recording makes some up."""
    monkeypatch.chdir(tmp_path)
    recorded = ReplayBackend.fit

    def fit(backend, problem, plan):
        found = recorded(backend, problem, plan)
        return found and replace(found, raw=RawAlgorithm(CUDART, words(plan)))

    monkeypatch.setattr(ReplayBackend, "fit", fit)


def tune(winners, path=CACHE, **cells):
    """Every plan runs on every shape. The winner takes 5 us, FAST 8 and the others 10."""
    rows = [
        trial(plan, 5, shape, **cells) if plan == winner else trial(plan, us, shape)
        for shape, winner in winners.items()
        for plan, us in {DEFAULT: 10, FAST: 8, FASTEST: 10, CLUSTERED: 10}.items()
    ]
    lttune.tune(list(winners), op="gemm", path=path, replay=write_trials(Path("gpu.csv"), rows))


def export(cache=CACHE, flags="", status=0):
    command = f"export {cache} --format paddle-raw -o {RAW} {flags}"
    result = CliRunner().invoke(main, shlex.split(command), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return " ".join(result.stderr.split())


def test_the_key_is_the_one_that_paddles_own_code_gave():
    assert paddle_raw.key(1, 4096, 4096) == paddle_raw.key(32, 3000, 2049) == 7105337883826336921


def test_every_m_gets_the_winner_at_its_buckets_largest_m_with_its_cluster():
    tune({(1, *LAYER): FAST, (32, *LAYER): CLUSTERED, (100, *LAYER): FASTEST, (512, *LAYER): FAST})
    said = export()
    assert "2.000x as fast as Paddle does with no file" in said
    assert "Warning" not in said
    reader = RawReader(RAW, CUDART)
    expected = {1: CLUSTERED, 32: CLUSTERED, 33: FASTEST, 128: FASTEST, 129: FAST, ANY_M: FAST}
    assert {m: reader.words_for(m, *LAYER) for m in expected} == {
        m: words(plan) for m, plan in expected.items()
    }
    assert len(reader.algos) == 16
    assert reader.words_for(1, 256, 512) is None


def test_a_winner_that_needs_over_4_mib_gives_way():
    tune({(32, *LAYER): CLUSTERED}, workspace=2**22 + 1)
    assert "1.250x" in export()
    assert set(RawReader(RAW, CUDART).algos.values()) == {words(FAST)}


def test_layers_of_one_bucket_get_the_winner_of_the_largest():
    tune({(32, 400, 200): FASTEST, (32, *LAYER): CLUSTERED, (32, 300, 256): FAST})
    export()
    assert RawReader(RAW, CUDART).words_for(32, 400, 200) == words(CLUSTERED)


def test_a_bucket_whose_layers_were_never_checked_together_is_left_out():
    tune({(32, *LAYER): CLUSTERED, (32, 64, 64): FAST})
    tune({(32, 400, 200): FASTEST}, Path("other.csv"))
    write_cache(CACHE, lttune.load("other.csv"))
    assert "16 of 32 buckets were left out" in export()
    reader = RawReader(RAW, CUDART)
    assert (reader.words_for(1, *LAYER), reader.words_for(1, 64, 64)) == (None, words(FAST))


def test_the_words_outlast_a_rewrite_and_a_spreadsheet():
    tune({(32, *LAYER): CLUSTERED})
    export()
    written = RAW.read_bytes()
    write_rows(CACHE, read_rows(CACHE), delimiter=";", quoting=1)
    CacheFile(CACHE).tidy()
    export()
    assert RAW.read_bytes() == written
    assert read_rows(CACHE)[0] == read_rows(FORMAT_1)[0]


@pytest.mark.parametrize("text", [FORMAT_1.read_text(), PADDLE_TEXT], ids=["released", "paddle"])
def test_a_cache_without_raw_algorithms_gets_the_remedy(text):
    CACHE.write_text(text)
    assert "lttune tune --shapes CACHE -o CACHE --op gemm --force" in export(status=1)
    assert not RAW.exists()


def test_machines_are_never_mixed():
    tune({(32, *LAYER): CLUSTERED})
    write_cache(CACHE, [row._replace(origin=A100) for row in lttune.load(CACHE)])
    assert "several machines" in export(status=2)
    assert "must run on NVIDIA A100 with cuBLASLt 12.9.1" in export(flags="--gpu a100")


@pytest.mark.parametrize(
    ("text", "status"),
    [("12080\n", 0), ("12080\n-5 1 2 3 4 5 6 7 8 \n", 0), (PADDLE_TEXT, 1), ("1\n2\n3\n", 1)],
)
def test_only_a_raw_cache_is_replaced(text, status):
    tune({(32, *LAYER): CLUSTERED})
    RAW.write_text(text)
    export(status=status)
    assert (RAW.read_text() == text) == bool(status)
