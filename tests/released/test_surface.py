"""A program that was written against a release keeps working."""

import json
from pathlib import Path

import pytest
from click.testing import CliRunner

import lttune
from lttune.cli import main
from lttune.core.resources import data_folder
from tests.dry_gpu import DryGpu

torch = pytest.importorskip("torch")
from tests.released import surface  # noqa: E402

SAMPLES = Path(__file__).parents[1] / "data" / "released"
RELEASED = json.loads((SAMPLES / "surface.json").read_bytes())
# CHANGELOG.md has the upgrade step of each.
NEW_DEFAULTS = {
    ("lttune.torch.convert", "rotate"): "None",
    ("lttune.torch.Int8Linear.from_linear", "rotate"): "True",
}


@pytest.mark.parametrize("name", RELEASED["calls"])
def test_a_call_has_its_parameters_and_new_ones_are_optional(name):
    then, now = RELEASED["calls"][name], surface.calls()[name]
    then = [[p, kind, NEW_DEFAULTS.get((name, p), default)] for p, kind, default in then]
    assert [parameter for parameter in now if parameter in then] == then
    added = [parameter for parameter in now if parameter not in then]
    assert all(kind == "KEYWORD_ONLY" and default for _, kind, default in added)


@pytest.mark.parametrize("name", RELEASED["commands"])
def test_a_command_has_its_flags_and_new_ones_are_optional(name):
    then, now = RELEASED["commands"][name], surface.commands()[name]
    for flag, was in then.items():
        assert set(now[flag]["choices"]) >= set(was["choices"]), flag
    assert all(then[flag]["required"] for flag in now if now[flag]["required"])


def test_errors_are_caught_as_before():
    for name, bases in RELEASED["errors"].items():
        assert set(surface.errors()[name]) >= set(bases)


@pytest.mark.parametrize("header", ["lttune.hpp", "lttune/cache.hpp"])
def test_include_paths(header):
    assert Path(CliRunner().invoke(main, ["include-dir"]).stdout.strip(), header).is_file()


def test_a_choice_has_its_fields(monkeypatch):
    DryGpu(monkeypatch)
    choice = lttune.explain(1, 4096, 4096)
    assert choice.cached is False
    assert f"{choice.plan}, {choice.reason}" in str(choice)


def test_environment_variables(tmp_path, monkeypatch):
    DryGpu(monkeypatch, compiles=True).use_cpu_tensors(monkeypatch, torch)
    monkeypatch.setenv("LTTUNE_CACHE", str(data_folder("caches") / "h100-llama-3.1-8b.csv"))
    monkeypatch.setenv("LTTUNE_RECORD", str(tmp_path / "met.csv"))
    monkeypatch.setenv("LTTUNE_KERNEL_DIR", str(tmp_path / "kernels"))
    x, w = (torch.empty(rows, 4096, dtype=torch.int8) for rows in (1, 4096))
    lttune.gemm_dequant(x, w, 0.5)
    assert "1,4096,4096,int8,gemm_dequant,yes,1" in (tmp_path / "met.csv").read_text()
    assert list((tmp_path / "kernels").glob("*.cubin"))
