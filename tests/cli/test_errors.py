import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest


def files():
    return {path: path.read_bytes() for path in Path().glob("*.csv")}


@pytest.mark.parametrize(
    ("command", "status", "message"),
    [
        ("shapes --m 1:x", 2, "'1:x' is neither a whole number nor START:STOP:STEP"),
        ("shapes --k 64", 2, "--k and --n go together"),
        ("shapes --model gpt", 2, "the presets are"),
        ("shapes --dtype int4", 2, "'int4' is not one of int8, bf16"),
        ("shapes --dtype fp32", 2, "for a dense GEMM"),
        ("shapes --bias", 2, "need a float dtype"),
        ("shapes --dtype bf16 --scales row", 2, "each row need the dtype fp8"),
        ("shapes --groups 27", 2, "dtype must be bfloat16"),
        ("shapes --experts 0", 2, "experts must be from 1 to 4096"),
        ("shapes --experts 5000", 2, "over the limit of 4096"),
        ("shapes --dtype fp16 --groups 3 --bias", 2, "neither together"),
        ("shapes --shapes cache.csv --dtype fp8", 1, "has int8 shapes, but none of float8"),
        ("tune --dtype fp8 --op gemm_dequant", 2, "gemm_dequant needs int8"),
        ("tune --op gather_gemm_scatter", 2, "has groups or experts"),
        ("shapes --shapes gone.csv", 1, "cannot read gone.csv: No such file"),
        ("lookup cache.csv 1 1024", 2, "Missing argument 'N'"),
        ("lookup fleet.csv 1 512 1024", 2, "rows of several machines fit"),
        ("lookup cache.csv 1 2048 1024", 1, "no int8 gemm row for K=2048 N=1024"),
        ("lookup cache.csv 1 1024 2048 --gpu a100", 1, "that passes the filters"),
        ("show gone.csv", 1, "cannot read gone.csv"),
        ("show .", 1, "Is a directory"),
        pytest.param(f"show {'x' * 300}", 1, "too long", id="long name"),
        ("export cache.csv", 2, "Missing option '-o'"),
        ("export cache.csv -o cache.csv", 1, "exists and is not a Paddle file"),
        ("export cache.csv -o no/out.csv", 1, "the folder no does not exist"),
        ("export fleet.csv -o out.csv", 1, "nothing to write"),
        ("tune --workspace 32", 2, "write 32MiB"),
        ("tune --workspace lots", 2, "not a size such as 32MiB"),
        ("tune --workspace 5GiB", 2, "from 0 to 4 GiB"),
        ("tune -o out.csv --paddle ./out.csv", 2, "must name different files"),
        ("tune --op gemm_dequant --paddle out.csv", 2, "--paddle needs the rows of --op gemm"),
        ("tune --paddle cache.csv", 1, "exists and is not a Paddle file"),
    ],
)
def test_a_failure_is_a_message_on_stderr_and_changes_no_file(run, command, status, message):
    before = files()
    result = run(command, status)
    assert message in result.stderr
    assert result.stdout == ""
    assert files() == before


def without_gpu(*arguments, **variables):
    return subprocess.run(
        [sys.executable, "-m", "lttune", *arguments],
        env=os.environ | {"CUDA_VISIBLE_DEVICES": ""} | variables,
        capture_output=True,
        text=True,
    )


@pytest.mark.parametrize("flags", [[], ["--devices=all"], ["--devices=0"], ["--budget=5m"]])
def test_tune_without_a_gpu_says_what_to_do(tmp_path, flags):
    result = without_gpu("tune", "-o", tmp_path / "cache.csv", *flags)
    assert (result.returncode, result.stdout) == (1, "")
    assert result.stderr.startswith("Error: no GPU")
    assert "--replay" in result.stderr or "CUDA_VISIBLE_DEVICES" in result.stderr
    assert len(result.stderr.splitlines()) <= 2
    assert not list(tmp_path.iterdir())


def test_doctor_without_a_gpu_still_reports_the_libraries():
    result = without_gpu("doctor")
    assert result.returncode == 1
    assert all(part in result.stdout for part in ("no GPU", "cuBLASLt", "NVRTC", "CuPy"))
    assert "this machine cannot tune" in result.stderr
    assert "Traceback" not in result.stderr


@pytest.mark.parametrize(("variable", "mark"), [("HOME", "ok"), ("CUPY_CACHE_DIR", "missing")])
def test_cupy_needs_no_home_unless_told_to_use_one(tmp_path, monkeypatch, variable, mark):
    monkeypatch.delenv("CUPY_CACHE_DIR", raising=False)
    (tmp_path / "file").touch()
    result = without_gpu("doctor", **{variable: str(tmp_path / "file/home")})
    assert [mark, "CuPy"] in [line.split()[:2] for line in result.stdout.splitlines()]
    assert "Traceback" not in result.stderr


def test_tuning_off_linux_is_refused(run, monkeypatch):
    monkeypatch.setattr("lttune.tuning.sweep.sys", SimpleNamespace(platform="win32"))
    assert "needs Linux" in run("tune -o new.csv", status=1).stderr
