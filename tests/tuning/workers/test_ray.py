import os
import subprocess
import sys
from collections import Counter

import pytest

import lttune
from tests.tuning.kills import ROOT
from tests.tuning.recordings import timeless_rows, write_ladder

pytestmark = pytest.mark.slow
MS = range(1, 41)
UNSHARE = ["unshare", "--net", *(["--map-root-user"] if os.geteuid() else [])]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Where the sweeps of ray_cluster.py left their files."""
    if subprocess.call(" ".join([*UNSHARE, "true"]), shell=True):
        pytest.skip("Ray runs only in a network namespace, and `unshare --net` is not allowed")
    folder = tmp_path_factory.mktemp("ray")
    for gpu in ("H100", "A100"):
        recording = write_ladder(folder / f"{gpu}.csv", MS, gpu)
        lttune.tune([(m, 512, 256) for m in MS], path=folder / "alone.csv", replay=recording)
    kept = {k: v for k, v in os.environ.items() if k != "CUDA_VISIBLE_DEVICES"}
    result = subprocess.run(
        [*UNSHARE, sys.executable, "-m", "tests.tuning.workers.ray_cluster"],
        cwd=folder,
        env=kept | {"PYTHONPATH": str(ROOT), "RAY_USAGE_STATS_ENABLED": "0"},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return folder


@pytest.mark.parametrize(("name", "lost"), [("killed-actor", 1), ("lost-node", 2)])
def test_a_mixed_cluster_ends_with_the_rows_of_an_undisturbed_run(folder, name, lost):
    said = (folder / f"{name}.txt").read_text()
    assert said.count("with 2 workers") == 2, said
    assert said.count("going on without Ray worker") == lost
    assert said.endswith("exit 0")
    assert timeless_rows(folder / f"{name}.csv") == timeless_rows(folder / "alone.csv")
    starts = Counter(tuple(line.split()[::2]) for line in (folder / f"{name}.log").open())
    assert len(starts) == 2 * len(MS) >= starts.total() - lost


@pytest.mark.parametrize(
    ("name", "message"),
    [("closed-port", "cannot join the Ray cluster at 127.0.0.1:9"), ("no-gpu", "has no free GPU")],
)
def test_a_cluster_that_is_of_no_use_is_named(folder, name, message):
    said = (folder / f"{name}.txt").read_text()
    assert message in said
    assert said.endswith("exit 1")
    assert not (folder / f"{name}.csv").exists()
