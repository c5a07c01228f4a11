import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from lttune import load
from lttune.cache.entry import Role
from lttune.core.plan import KernelPlan, LtPlan
from tests.cache.samples import A100, LATE, OPERATIONS, entry, read_rows, write_cache, write_rows


def caches(a, b):
    return write_cache(Path("a.csv"), a), write_cache(Path("b.csv"), b)


def lines(result):
    return [" ".join(line.split()) for line in result.stdout.splitlines() if line]


def test_the_program_starts_without_plotting_or_pandas():
    check = "import sys, lttune.cli; assert not {'matplotlib', 'pandas'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", check], check=True, cwd=Path(__file__).parents[2])


def test_a_report_replaces_an_earlier_one(run):
    run("report fleet.csv -o r.html")
    assert Path("r.html").read_text("utf-8").count("<img") == 2
    run("report paddle.csv -o r.html")
    assert "The file names no GPU" in Path("r.html").read_text("utf-8")


def test_every_operation_is_shown_plotted_merged_and_retuned(run):
    run(f"merge {shlex.quote(str(OPERATIONS))} fleet.csv -o all.csv")
    assert set(load("all.csv")) == {*load(OPERATIONS), *load("fleet.csv")}
    assert "8 1 786432 - 10.0 1.0% - - lttune encode: BLOCK=256 SHARE=2" in lines(
        run("show all.csv")
    )
    assert "5 only in A" in run("diff all.csv fleet.csv").stdout
    run("report all.csv -o r.html")
    assert Path("r.html").read_text("utf-8").count("<img") == 7
    assert set(lines(run("shapes --shapes all.csv --m 2"))[1:]) == {
        "2,512,1024,int8,,",
        "2,14336,4096,bfloat16,bfloat16,",
        "2,14336,4096,float8_e4m3fn,bfloat16,",
        "2,32,64,float16,,groups27",
        "2,2048,1536,int8,bfloat16,experts128",
    }


def test_verify_cannot_pass_on_users_kernels_alone(run):
    write_cache(Path("own.csv"), [e for e in load(OPERATIONS) if e.problem.op == "kernel"])
    assert "1 row of your own kernels" in run("verify own.csv", status=1).stderr


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("report cache.csv -o cache.csv", "not an lttune report"),
        ("report cache.csv -o paddle.csv", "not an lttune report"),
        ("report cache.csv -o notes.txt", "not an lttune report"),
        ("report cache.csv -o no/r.html", "does not exist"),
        ("report empty.csv -o r.html", "has no rows"),
        ("merge cache.csv fleet.csv -o paddle.csv", "is a Paddle file"),
        ("merge cache.csv fleet.csv -o notes.txt", "left as it is"),
        ("merge fleet.csv notes.txt -o cache.csv", "notes.txt is not a cache"),
        ("merge cache.csv missing.csv -o new.csv", "cannot read missing.csv"),
        ("diff cache.csv notes.txt", "notes.txt is not a cache"),
    ],
)
def test_a_failure_changes_no_file(run, command, message):
    def files():
        return {path: path.read_bytes() for path in Path().iterdir() if path.suffix != ".lock"}

    Path("notes.txt").write_text("Mine\n")
    write_cache(Path("empty.csv"), [])
    before = files()
    assert message in run(command, status=1).stderr
    assert files() == before


@pytest.mark.parametrize("output", ["a.csv", "b.csv", "new.csv"])
def test_in_a_merge_the_newer_row_wins_and_then_the_later_file(run, output):
    a = [entry(1, time_ms=9, tuned_at=LATE), entry(2, time_ms=1), entry(3)]
    b = [entry(1, time_ms=1), entry(2, time_ms=9), entry(1, origin=A100)]
    caches(a, b)
    assert "kept: 4; superseded: 2" in run(f"merge a.csv b.csv -o {output}").stderr
    assert set(load(output)) == {a[0], a[2], b[1], b[2]}


def test_a_merge_keeps_the_outputs_rows_and_everyones_columns(run):
    for path, name in zip(caches([entry(3)], [entry(4)]), ("owner", "note"), strict=True):
        heading, row = read_rows(path)
        write_rows(path, [[*heading, name], [*row, f"={name}"]])
    run("merge a.csv b.csv paddle.csv -o fleet.csv")
    heading, *rows = read_rows(Path("fleet.csv"))
    assert heading[-2:] == ["owner", "note"]
    assert [row[0] for row in rows] == ["1", "64", "2", "1", "3", "4"]
    assert [row[-2:] for row in rows[-2:]] == [["'=owner", ""], ["", "'=note"]]


def test_diff_of_two_gpus_goes_shape_by_shape(run):
    deep, shallow = (KernelPlan.of("decode", tile_m=8, tile_n=16, depth=depth) for depth in (4, 2))
    a = [entry(1), entry(2), entry(3, plan=deep, time_ms=0), entry(4), entry(5)]
    b = [entry(1, time_ms=0.04), entry(2, plan=LtPlan(7), time_ms=0.02), entry(3, plan=shallow)]
    b += [entry(4), entry(5, role=Role.PADDLE)]
    caches(a, [row._replace(origin=A100) for row in b])
    h100, a100 = "NVIDIA H100 with cuBLASLt 12.9.1", "NVIDIA A100 with cuBLASLt 12.9.1"
    summary = "4 rows in both, 2 plans changed; B takes 2.000 of A's time "
    summary += "(geomean; from 1.000 to 4.000)"
    alone = ["M K N us plan", "5 512 1024 10.0 cuBLASLt 21: 64x64"]
    assert lines(run("diff a.csv b.csv")) == [
        f"gemm (int8 to int32) on {h100} (A) and {a100} (B)",
        "M K N A us B us B/A plan",
        "1 512 1024 10.0 40.0 4.000 same",
        "2 512 1024 10.0 20.0 2.000 cuBLASLt 21: 64x64 -> cuBLASLt 7: untiled",
        "3 512 1024 - 10.0 - lttune decode: 8x16 (depth 4 -> 2)",
        summary,
        *(f"Only in A: gemm (int8 to int32) on {h100}", *alone),
        *(f"Only in B: gemm (int8 to int32) for Paddle's file on {a100}", *alone),
        f"In all: 1 only in A, 1 only in B, {summary}",
    ]


def test_diff_of_a_fleet_goes_machine_by_machine(run):
    caches([entry(1), entry(2)], [])
    assert "1 only in A, 1 only in B, 1 row in both" in lines(run("diff a.csv fleet.csv"))[-1]
    assert "2 only in A, 0 only in B, 0 rows in both" in lines(run("diff a.csv b.csv"))[-1]
