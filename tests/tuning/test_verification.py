"""`lttune verify`, with a recording in place of the GPU's timings."""

import json
import re
import shlex
from dataclasses import replace
from pathlib import Path

import pytest
from click.testing import CliRunner

import lttune
from lttune.cache.entry import Role, Settings
from lttune.cli import main
from lttune.core.plan import KernelPlan
from lttune.tuning.backends.replay import ReplayBackend
from lttune.tuning.backends.trials import WRONG_OUTPUT
from tests.cache.samples import dequant, entry, write_cache
from tests.tuning.recordings import DEFAULT, FAST, FASTEST, H100, SHAPE, trial, write_trials
from tests.workloads.models.test_models import TINY

CACHE, RECORDING = Path("cache.csv"), Path("recording.csv")


def gpu(*rows, version="13.1.0"):
    rows = [row | {"gpu": "H100", "cublasLt": version} for row in (trial(DEFAULT, 10), *rows)]
    return write_trials(RECORDING, rows)


@pytest.fixture
def best():
    return lttune.tune([SHAPE], replay=gpu(trial(FAST, 8))).lookup(*SHAPE)


@pytest.fixture
def verify(monkeypatch):
    monkeypatch.setattr("lttune.tuning.verification._REST_S", 0)

    def run(entries, recording, status, *flags):
        monkeypatch.setattr("lttune.cli.results.LiveBackend", lambda s: ReplayBackend(recording, s))
        before = write_cache(CACHE, entries).read_bytes() if entries else CACHE.read_bytes()
        result = CliRunner().invoke(main, ["verify", str(CACHE), *flags], catch_exceptions=False)
        assert result.exit_code == status, result.output
        assert CACHE.read_bytes() == before
        return result

    return run


def test_a_fresh_cache_passes(tune, verify):
    tune()
    result = verify(None, H100, 0)
    assert result.stdout == ""
    assert "All 9 rows are valid" in result.stderr


@pytest.mark.parametrize(
    ("now", "verdict", "detail"),
    [
        ([trial(FAST, 11)], "slower", "it takes 1.10 times as long as the default"),
        ([trial(FAST, "", failure="not supported")], "invalid", "not supported"),
        ([trial(FAST, 8), trial(FAST, "", failure=WRONG_OUTPUT)], "wrong", "its output differs"),
    ],
)
def test_a_row_that_went_bad_is_listed(best, verify, now, verdict, detail):
    result = verify([best], gpu(*now), 1)
    assert result.stdout.startswith(f"{verdict:7}  gemm M=64 K=512 N=256, {FAST}: {detail}")
    assert f"1 of 1 rows failed: 1 {verdict}" in result.stderr


@pytest.mark.parametrize("times_us", [[10.2], [12] * 7 + [9] * 14], ids=["slightly", "once"])
def test_a_small_or_passing_loss_does_not_stop_a_deployment(best, verify, times_us):
    verify([best], gpu(*(trial(FAST, us, stage="race") for us in times_us)), 0)


@pytest.mark.parametrize(
    ("times_us", "status"),
    [([8], 0), ([12, 8], 0), ([12, 12, 8], 0), ([12, 12, 12], 1)],
    ids=["fast", "a bad moment", "two bad moments", "slow"],
)
def test_a_suspect_is_timed_again_after_the_other_rows(verify, monkeypatch, times_us, status):
    def recording(us):
        shapes = SHAPE, (128, *SHAPE[1:])
        rows = [trial(DEFAULT, 10, shape) for shape in shapes]
        return write_trials(RECORDING, [*rows, trial(FAST, us), trial(FAST, 8, shapes[1])])

    def open_now(_, problem):
        opened.append(problem.m)
        us = times_us[opened.count(64) - 1]
        return open_recorded(ReplayBackend(recording(us), Settings()), problem)

    cache = lttune.tune([SHAPE, (128, *SHAPE[1:])], replay=recording(8))
    opened, open_recorded = [], ReplayBackend.open
    monkeypatch.setattr(ReplayBackend, "open", open_now)
    assert verify(cache, RECORDING, status).stdout.count("slower") == status
    assert opened == [64, 128] + [64] * (len(times_us) - 1)


def test_rows_of_another_version_are_stale_until_this_one_has_its_own(best, verify):
    upgraded = gpu(trial(FAST, 8), version="13.2.0")
    assert "tuned on replay of H100 with cuBLASLt 13.1.0" in verify([best], upgraded, 1).stdout
    result = verify(lttune.tune([SHAPE], replay=upgraded), upgraded, 0)
    assert "Checking 2 rows on replay of H100 with cuBLASLt 13.2.0; 1 more serve" in result.stderr


def test_a_cache_of_another_gpu_fails(best, verify):
    foreign = best._replace(origin=replace(best.origin, gpu="A100"))
    assert verify([foreign], RECORDING, 1).stdout.startswith("stale")


@pytest.mark.parametrize("kernel", ["gone", "ampere"])
def test_a_kernel_or_tile_that_is_gone_is_stale(best, verify, kernel):
    gone = best._replace(plan=KernelPlan.of(kernel, tile_m=8))
    assert "has no such kernel" in verify([gone], RECORDING, 1).stdout


@pytest.mark.parametrize(
    "change", [{"op": "conv"}, {"dtype": "int4"}, {"out_dtype": "int8"}, {"k": 2**20}]
)
def test_a_problem_that_cannot_be_run_is_invalid(best, verify, change):
    odd = best._replace(problem=best.problem._replace(**change))
    assert "cannot run such a problem" in verify([odd], RECORDING, 1).stdout


def test_paddles_row_may_be_slower_beside_a_best_one_but_not_in_its_own_file(best, verify):
    recording = gpu(trial(FAST, 8), trial(FASTEST, 15))
    verify([best, best._replace(role=Role.PADDLE, plan=FASTEST)], recording, 0)
    CACHE.write_text(f"64,512,256,7,0,0,{FASTEST.tile},1,0,0,0,0.015\n")
    assert verify(None, recording, 1).stdout.startswith("slower   gemm M=64 K=512 N=256 (for Pad")


def test_a_cache_without_rows_fails(verify):
    write_cache(CACHE, [])
    assert "has no rows" in verify(None, H100, 1).stderr


@pytest.mark.parametrize(("us", "status"), [(8, 0), (11, 1)])
def test_json_is_all_of_stdout_and_leaves_the_status_alone(best, verify, us, status):
    found = json.loads(verify([best], gpu(trial(FAST, us)), status, "--json").stdout)
    assert (found["ok"], found["rows_checked"], found["cublaslt"]) == (not status, 1, "13.1.0")
    failures = [(f["verdict"], f["detail"][:13], f["row"]["plan"]) for f in found["failures"]]
    assert failures == [("slower", "it takes 1.10", str(FAST))] * status


# On two GPUs: query, key and value, the attention's output, gate and up, and down.
LAYERS = [(64, 96), (32, 64), (64, 100), (50, 64)]
MODEL = "--model", "my model", "--tp", "2"


def write_model(**fields):
    Path("my model").mkdir()
    Path("my model/config.json").write_text(json.dumps(json.loads(TINY) | fields))


def test_a_layer_without_rows_fails_until_the_printed_command_has_run(verify):
    write_model()
    recording = write_trials(RECORDING, [trial(DEFAULT, 10, (4, *layer)) for layer in LAYERS])
    rows = lttune.tune([(4, *layer) for layer in LAYERS[1:3]], replay=recording)
    verify(rows, recording, 0)
    result = verify(None, recording, 1, *MODEL)
    assert result.stdout.splitlines() == [
        "missing  int8 K=64 N=96: no rows for model.layers.*.self_attn.q_proj+k_proj+v_proj",
        "missing  int8 K=50 N=64: no rows for model.layers.*.mlp.down_proj",
    ]
    message, _, command = result.stderr.splitlines()[-1].partition(". Add them with: ")
    assert message == "Error: no rows for 2 of the model's 4 layers"

    found = json.loads(verify(None, recording, 1, *MODEL, "--json").stdout)
    assert (found["ok"], found["failures"], found["tune_command"]) == (False, [], command)
    assert [(layer["k"], layer["n"]) for layer in found["missing_layers"]] == LAYERS[::3]
    assert found["missing_layers"][1]["names"] == ["model.layers.*.mlp.down_proj"]

    tuning = [*shlex.split(command)[1:], "--m", "4", "--replay", str(recording)]
    assert CliRunner().invoke(main, tuning).exit_code == 0
    assert "Every layer of my model has rows" in verify(None, recording, 0, *MODEL).stderr
    assert verify(None, recording, 1, *MODEL, "--separate").stdout.count("missing") == 2


FP8_ROWS = "gemm", "float8_e4m3fn", "bfloat16", "constant_weights_row_scales"
EXPERTS = {"model_type": "mixtral", "num_local_experts": 4, "num_experts_per_tok": 2}
EXPERTS["num_key_value_heads"] = 8


@pytest.mark.parametrize(
    ("kind", "fields", "flags", "missing"),
    [
        (dequant("float16", "constant_weights"), {}, "", []),
        (FP8_ROWS, {}, "", ["int8"] * 4),
        (FP8_ROWS, {}, "--dtype fp8", ["float8_e4m3fn"] * 4),
        (FP8_ROWS, {}, "--dtype fp8 --scales row", []),
        (dequant(), EXPERTS, "", ["int8 experts4"] * 2),
    ],
)
def test_only_rows_of_a_layers_own_dtype_and_variant_count(verify, kind, fields, flags, missing):
    write_model(**fields)
    rows = [entry(1, *layer, kind=kind) for layer in LAYERS]
    stdout = verify(rows, gpu(), 1, *MODEL, *flags.split()).stdout
    assert re.findall(r"missing  (.*) K=", stdout) == missing


@pytest.mark.parametrize(
    ("fields", "op"), [({}, "--op gemm_dequant "), (EXPERTS, "")], ids=["dense", "experts"]
)
def test_the_command_asks_for_rows_like_the_others(verify, fields, op):
    write_model(**fields, vocab_size=1000)
    rows = [entry(kind=dequant("float16", "constant_weights"))]
    stderr = verify(rows, gpu(), 1, *MODEL, "--lm-head").stderr
    assert "1 of 1 rows failed" in stderr
    assert stderr.endswith(
        f"lttune tune --model 'my model' --tp 2 --lm-head {op}--out-dtype float16 -o cache.csv\n"
    )


@pytest.mark.parametrize("flags", ["--tp 2", "--dtype fp8", "--model llama"])
def test_a_models_options_are_checked(best, verify, flags):
    assert "model" in verify([best], RECORDING, 2, *flags.split()).stderr
