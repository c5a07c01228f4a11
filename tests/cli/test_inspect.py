import json
import shutil
from pathlib import Path

import pytest

from lttune.cache.columns import COLUMNS
from lttune.cache.entry import Origin
from lttune.cli import inspect
from lttune.cuda.diagnosis import Finding
from tests.cache.samples import PADDLE_TEXT, entry, write_cache


def lines(result):
    return [" ".join(line.split()) for line in result.stdout.splitlines() if line]


def test_lookup_in_words(run):
    result = run("lookup cache.csv 65 1024 2048")
    assert result.stdout == (
        "gemm M=512 K=1024 N=2048: cuBLASLt 21: 64x128, stages 128x6; 6.1 us "
        "(measured, on NVIDIA H100 80GB HBM3 with cuBLASLt 13.1.0)\n"
    )
    assert result.stderr == ""


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("cache.csv 2 1024 2048", {"M": 64, "algoId": 21, "time": 0.0044267, "role": "best"}),
        ("cache.csv 0 1024 2048 --op gemm_dequant", {"M": 1, "algoId": None, "kernel": "decode"}),
        ("paddle.csv 999 512 1024", {"M": 64, "workspaceSize": 4096, "source": "imported"}),
        ("fleet.csv 1 512 1024 --gpu a100", {"M": 2, "gpu": "NVIDIA A100"}),
        ("h100-llama-3.1-8b 100 14336 4096", {"M": 128, "K": 14336, "source": "measured"}),
    ],
)
def test_lookup_as_json(run, arguments, expected):
    row = json.loads(run(f"lookup {arguments} --json").stdout)
    assert tuple(row) == COLUMNS
    assert {name: row[name] for name in expected} == expected


def test_a_local_file_comes_before_a_shipped_cache(run):
    shutil.copy("paddle.csv", "h100-llama-3.1-8b")
    assert "imported" in run("lookup h100-llama-3.1-8b 1 512 1024").stdout


def test_a_warning_stays_out_of_the_result(run):
    Path("cache.csv").write_text(Path("cache.csv").read_text() + "8,1024,20")
    result = run("lookup cache.csv 8 1024 2048 --json")
    assert json.loads(result.stdout)["M"] == 64
    assert result.stderr.startswith("Warning: cache.csv, line 11: left out the last row")


def test_show(run):
    summary = "3 shapes, 1.057x over the default (geomean; from 1.00x to 1.10x)"
    assert lines(run("show cache.csv --op gemm")) == [
        "gemm (int8 to int32) on NVIDIA H100 80GB HBM3 with cuBLASLt 13.1.0, measured",
        "M K N default us tuned us noise speed-up TOPS plan",
        "1 1024 2048 4.6 4.3 0.2% 1.07x 1 cuBLASLt 21: 64x64, stages 128x5",
        "64 1024 2048 4.4 4.4 0.2% 1.00x 61 cuBLASLt 21: 64x64, stages 128x5",
        "512 1024 2048 6.7 6.1 0.2% 1.10x 351 cuBLASLt 21: 64x128, stages 128x6",
        summary,
        f"For Paddle's file: {summary}",
    ]


def test_show_marks_what_paddles_file_does_not_say(run):
    title, _, _, row, summary = lines(run("show paddle.csv"))
    assert title == "gemm (int8 to int32) on an unnamed GPU, imported"
    assert row.startswith("64 512 1024 - 11.0 - - 6 cuBLASLt 21")
    assert summary == "2 shapes"


@pytest.mark.parametrize(("filters", "gpus"), [("", ["A100", "H100"]), ("--gpu h100", ["H100"])])
def test_show_has_a_table_for_each_machine(run, filters, gpus):
    titles = [line for line in lines(run(f"show fleet.csv {filters}")) if " on " in line]
    assert [title.split()[6] for title in titles] == gpus


def test_show_says_when_no_row_is_left(run):
    result = run("show fleet.csv --cublaslt 11")
    assert (result.stdout, result.stderr) == ("", "fleet.csv has no rows that pass the filters\n")


@pytest.mark.parametrize("command", ["show odd.csv", "lookup odd.csv 1 512 1024"])
def test_a_files_text_is_printed_as_text(run, command):
    write_cache(Path("odd.csv"), [entry(origin=Origin(gpu="[bold]\x1b[2JGPU"))])
    assert r"[bold]\x1b[2JGPU" in run(command).stdout


def test_export(run):
    result = run("export cache.csv --format paddle -o paddle.csv")
    assert Path("paddle.csv").read_bytes() == (
        b"1,1024,2048,21,0,0,15,1,0,23,0,0.004312\n"
        b"64,1024,2048,21,0,0,15,1,0,23,0,0.0044267\n"
        b"512,1024,2048,21,0,0,17,1,0,24,0,0.0061173\n"
    )
    assert result.stdout == ""
    assert "cublaslt_algo_caches_from_paddle" in result.stderr
    assert "1.057x as fast as Paddle does with no file" in result.stderr
    # That release checked its rows within 32 MiB.
    assert "must also serve M=1..32 1024x2048 workspace=4MiB" in result.stderr


def test_export_repairs_a_spreadsheets_copy_and_warns_of_unchecked_rows(run):
    Path("saved.csv").write_text("\ufeff" + PADDLE_TEXT.replace(",", ";"), "utf-8", newline="\r\n")
    result = run("export saved.csv -o out.csv")
    assert Path("out.csv").read_bytes() == PADDLE_TEXT.encode()
    assert "Warning: 2 of 2 rows were never checked" in result.stderr


@pytest.mark.parametrize(("ok", "mark", "status"), [(True, "ok", 0), (False, "missing", 1)])
def test_doctor_lists_every_finding(run, monkeypatch, ok, mark, status):
    findings = [Finding("driver", ok, "one"), Finding("CuPy", True, "two")]
    monkeypatch.setattr(inspect, "diagnose", lambda: findings)
    monkeypatch.setattr(inspect, "diagnose_vllm", lambda: Finding("vLLM", True, "three"))
    assert lines(run("doctor", status)) == [f"{mark} driver one", "ok CuPy two", "ok vLLM three"]


def test_doctor_fails_where_only_the_plugin_cannot_attach(run, monkeypatch):
    monkeypatch.setattr(inspect, "diagnose", lambda: [Finding("driver", True, "one")])
    monkeypatch.setattr(inspect, "diagnose_vllm", lambda: Finding("vLLM", False, "two"))
    assert "vLLM would run without lttune" in run("doctor", 1).stderr
