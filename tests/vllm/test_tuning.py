"""A server's first start, with a recording in its GPU's place."""

import os

import pytest

pytest.importorskip("vllm")
from filelock import FileLock
from vllm.config import SchedulerConfig

import lttune
from lttune.cuda import driver
from lttune.runtime.caches import rows_of
from lttune.tuning.backends.trials import PLAN_COLUMNS
from lttune.tuning.options import Options
from lttune.vllm.products import layers_of
from tests.dry_gpu import H100
from tests.tuning.recordings import write_trials
from tests.vllm.checkpoints import float_model, save
from tests.vllm.recorded_gpu import RecordedGpu

TOKENS = 1, 2, 4, 8
DENSE = {"op": "gemm_dequant", "variant": "constant_weights", "kernel": "decode"}
EXPERTS = {"op": "gather_gemm_scatter", "variant": "experts4", "kernel": "decode_experts"}
PROBLEMS = [DENSE | {"M": m, "K": 256, "N": n} for m in TOKENS for n in (256, 768)]
PROBLEMS += [EXPERTS | {"M": 2 * m, "K": 256, "N": n} for m in TOKENS for n in (256, 512)]


class Server:
    def __init__(self, worker, folder, monkeypatch):
        self._worker, self._folder = worker, save(float_model("qwen3_moe"), folder / "model")
        self.gpu = RecordedGpu(folder / "trials.csv", H100.name, folder / "starts")
        self.cache = folder / "caches/lttune/vllm.csv"
        self.gpu.starts.touch()
        monkeypatch.setattr(Options, "backend_maker", lambda _: self.gpu)
        monkeypatch.setattr(driver, "gpu_count", lambda: 1)

    def record(self, delays=(1,)):
        same = {"dtype": "int8", "outDtype": "bfloat16", "workspace": 0, "waves": 0}
        same |= dict.fromkeys(PLAN_COLUMNS, "")
        plans = [(0, 8, 10), (-1, 4, 9)]  # The default has eight warps, and four are faster.
        rows = [
            problem
            | same
            | {"params": f"depth=4 tile_m=8 tile_n=16 warps={warps}", "heuristicRank": rank}
            | {"us": us * delay, "stage": "race"}
            for problem in PROBLEMS
            for rank, warps, us in plans
            for delay in delays
        ]
        write_trials(self.gpu.recording, rows)

    def start(self, seconds="20", **variables):
        """Returns the rows that its layers use."""
        sizes = {"max_num_batched_tokens": 8, "max_num_seqs": 8, "max_model_len": 2048}
        parts = {"scheduler_config": SchedulerConfig(**sizes, is_encoder_decoder=False)}
        variables["LTTUNE_TUNE_SECONDS"] = seconds
        model = self._worker.load(self._folder, "lttune", parts=parts, **variables)
        (name,) = {layer.lttune_cache for layer in layers_of(model).values()}
        return list(rows_of(name or os.environ["LTTUNE_CACHE"]))

    @property
    def sweeps(self):
        return len(self.gpu.starts.read_text().split())


@pytest.fixture
def server(worker, tmp_path, monkeypatch):
    return Server(worker, tmp_path, monkeypatch)


def test_the_first_start_tunes_and_later_ones_reuse_its_rows(server, said):
    server.record()
    rows = server.start()
    assert {row.problem[:4] for row in rows} == {
        (p["M"], p["K"], p["N"], p["op"]) for p in PROBLEMS
    }
    assert {row.plan.settings["warps"] for row in rows} == {4}
    assert said()[-1][1].endswith(f"; 6 have tuned rows in {server.cache}")
    assert server.start() == list(lttune.load(server.cache))
    assert server.sweeps == 1
    assert {level for level, _ in said()} == {"INFO"}


def test_another_gpu_tunes_its_own_rows_into_the_same_file(server):
    server.record()
    server.gpu.name = "Another GPU"
    assert server.start() == []
    server.gpu.name = H100.name
    assert len(server.start()) == len(PROBLEMS)
    assert len(lttune.load(server.cache)) == 2 * len(PROBLEMS)


@pytest.mark.parametrize("given", [{"seconds": "0"}, {"LTTUNE_CACHE": "h100-llama-3.1-8b"}])
def test_the_user_can_spare_it_the_tuning(server, given):
    assert bool(server.start(**given)) == ("LTTUNE_CACHE" in given)
    assert (server.sweeps, server.cache.parent.exists()) == (0, False)


@pytest.mark.parametrize(
    "trouble", ["erratic", "off the bus", "Not a directory", "lock", "vllm.csv"]
)
def test_a_failure_costs_a_warning_and_keeps_no_rows(server, said, trouble):
    if trouble != "off the bus":
        server.record((1, 1, 3) if trouble == "erratic" else (1,))
    if trouble == "Not a directory":
        server.cache.parents[1].touch()
    else:
        server.cache.parent.mkdir(parents=True)
    if trouble == "vllm.csv":
        server.cache.write_text("someone's notes")
    other_rank = FileLock(server.cache.with_suffix(".tuning"), thread_local=False)
    if trouble == "lock":
        other_rank.acquire()

    assert server.start("1" if trouble == "lock" else "20") == []
    (warning,) = (text for level, text in said() if level == "WARNING")
    assert warning.startswith(f"lttune cannot tune into {server.cache}")
    assert trouble in warning.partition("next start")[2]
    assert server.cache.exists() == (trouble == "vllm.csv")
