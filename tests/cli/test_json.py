"""`show --json` and `diff --json`. tests/tuning/test_verification.py has `verify --json`."""

import json
import math
from pathlib import Path

import pytest

from lttune.cache.entry import Origin
from lttune.cli.output import print_json
from lttune.core.plan import KernelPlan
from lttune.report.spread import Spread
from tests.cache.samples import A100, dequant, entry, write_cache
from tests.cli.test_results import caches, lines

PLAN = KernelPlan.of("decode", tile_m=8, tile_n=16)


def parsed(text):
    return json.loads(text, parse_constant=lambda name: pytest.fail(f"JSON has no {name}"))


def test_a_row_has_these_names_and_units(run):
    gemm = entry(4, default_time_ms=0.03)
    fused = entry(4, kind=dequant(), plan=PLAN, default_time_ms=0.02, noise=0.0)
    write_cache(Path("a.csv"), [gemm, fused])
    (table,) = parsed(run("show a.csv --op gemm_dequant --json").stdout)["tables"]
    assert table["speedup"] == pytest.approx({"geomean": 2, "min": 2, "max": 2})
    assert table["rows"] == [
        {"m": 4, "k": 512, "n": 1024, "op": "gemm_dequant", "dtype": "int8"}
        | {"out_dtype": "bfloat16", "variant": "", "gpu": "NVIDIA H100", "cublaslt": "12.9.1"}
        | {"source": "measured", "role": "best", "plan": str(PLAN), "plan_settings": PLAN.settings}
        | {"tuned_us": 10, "default_us": 20, "noise": 0, "speedup": 2, "speedup_over_cublaslt": 3}
        | {"tops": pytest.approx(2 * 4 * 512 * 1024 / 10e6), "percent_of_limit": None}
    ]


def test_show_has_what_its_text_has(run):
    text, tables = (
        lines(run("show cache.csv")),
        parsed(run("show cache.csv --json").stdout)["tables"],
    )
    assert [table["role"] for table in tables] == ["best", "paddle", "best"]
    for table in tables[::2]:
        assert table["title"] in text
        assert f"{table['speedup']['geomean']:.3f}x over the default" in "".join(text)
        form = "{m} {k} {n} {default_us:.1f} {tuned_us:.1f} {noise:.1%} "
        form += "{speedup:.2f}x {tops:.0f} {plan}"
        assert len({form.format(**row) for row in table["rows"]} & set(text)) == 3


@pytest.mark.parametrize("time_ms", [0, 1e-320, 1e308])
def test_a_time_that_means_nothing_is_null(run, time_ms):
    caches([entry(time_ms=time_ms, default_time_ms=1e308, origin=Origin())], [])
    (table,) = parsed(run("show a.csv --json").stdout)["tables"]
    assert table["speedup"] is None
    assert {table["rows"][0][name] for name in ("gpu", "tuned_us", "speedup", "tops")} == {None}
    assert run("show a.csv").stdout.count(" - ") == 5


def test_numbers_that_json_lacks_are_null(capsys):
    print_json({"NaN": [Spread(math.nan, -math.inf, 1.5)]})
    assert parsed(capsys.readouterr().out) == {"NaN": [{"geomean": None, "min": None, "max": 1.5}]}


def test_notes_and_errors_stay_off_stdout(run):
    assert parsed(run("show fleet.csv --cublaslt 11 --json").stdout) == {"tables": []}
    for command in "show missing.csv", "diff cache.csv missing.csv", "verify missing.csv":
        assert run(f"{command} --json", status=1).stdout == ""


def test_diff(run):
    b = [entry(1, time_ms=0.04), entry(2, plan=PLAN), entry(3, time_ms=0), entry(4), entry(6)]
    caches(map(entry, range(1, 6)), [row._replace(origin=A100) for row in b])
    found = parsed(run("diff a.csv b.csv --json").stdout)
    (table,) = found["tables"]
    assert table["title"] == lines(run("diff a.csv b.csv"))[0]
    for totals in found, table:
        assert (totals["rows_in_both"], totals["plans_changed"]) == (4, 1)
        assert totals["b_over_a"] == pytest.approx({"geomean": 4 ** (1 / 3), "min": 1, "max": 4})
    assert [
        (change["a"]["m"], change["b"]["tuned_us"], change["b_over_a"], change["plan_changed"])
        for change in table["changes"]
    ] == [(1, 40, 4, False), (2, 10, 1, True), (3, None, None, False)]
    alone = [(row["m"], row["gpu"]) for row in (*found["only_a"], *found["only_b"])]
    assert alone == [(5, "NVIDIA H100"), (6, "NVIDIA A100")]
