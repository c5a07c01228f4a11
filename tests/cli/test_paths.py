"""Names that lead nowhere, in every command and function that takes one."""

import os
import pwd
import shutil
from pathlib import Path

import pytest

import lttune
from tests.tuning.recordings import H100, H100_SHAPES

SHIPPED = "h100-llama-3.1-8b"
READERS = [
    *("show {}", "lookup {} 1 1024 2048", "verify {}", "diff {} cache.csv", "diff cache.csv {}"),
    *("report {} -o r.html", "export {} -o p.csv", "merge {} cache.csv -o m.csv"),
    *("shapes --shapes {}", "tune --replay {}"),
]
WRITERS = [
    *("report cache.csv -o {}", "merge cache.csv fleet.csv -o {}", "export cache.csv -o {}"),
    *(f"tune --replay {H100} {flag} {{}}" for flag in ("-o", "--paddle", "--trials")),
    "capture -o {} -- true",
]
FUNCTIONS = {
    "load": lttune.load,
    "tune into": lambda name: lttune.tune(H100_SHAPES, replay=H100, path=name),
    "trials": lambda name: lttune.tune(H100_SHAPES, replay=H100, trials=name),
    "replay": lambda name: lttune.tune(H100_SHAPES, replay=name),
    "Paddle's": lambda name: lttune.tune_cublaslt_gemm(1, 64, 64, "int8", True, False, name),
}


@pytest.fixture(params=["loop", "loop/x.csv", "~nobody-here/x.csv", "~/x.csv"])
def nowhere(request, run, monkeypatch):
    Path("loop").symlink_to("back")
    Path("back").symlink_to("loop")
    monkeypatch.setenv("HOME", os.devnull)
    return request.param


@pytest.mark.parametrize("command", READERS + WRITERS, ids=lambda c: c.replace(str(H100), "H100"))
def test_a_command_names_the_path(run, nowhere, command):
    said = run(command.format(nowhere), status=1).stderr
    assert said.startswith("Error: cannot ")
    assert Path(nowhere).name in said
    assert ("symbolic links" in said) == nowhere.startswith("loop")
    assert Path("loop").is_symlink()


@pytest.mark.parametrize("function", FUNCTIONS)
def test_a_function_names_the_path(nowhere, function):
    with pytest.raises(lttune.Error, match=f"cannot .*{Path(nowhere).name}"):
        FUNCTIONS[function](nowhere)


@pytest.mark.parametrize("function", ["load", "tune into"])
def test_a_user_without_a_home(run, monkeypatch, function):
    monkeypatch.delenv("HOME", raising=False)
    monkeypatch.setattr(pwd, "getpwuid", {}.__getitem__)
    with pytest.raises(lttune.Error, match=r"cannot .* ~/x\.csv"):
        FUNCTIONS[function]("~/x.csv")


def test_a_tilde_is_the_home_folder(run, monkeypatch):
    (home := Path("home").absolute()).mkdir()
    monkeypatch.setenv("HOME", str(home))
    run(f"tune --replay {H100} --output=~/a.csv")
    lttune.tune(H100_SHAPES, replay=H100, path="~/b.csv")
    run("merge ~/a.csv ~/b.csv --output=~/c.csv")
    (home / "config.json").write_text('{"model_type": "gpt2", "n_embd": 64, "n_head": 1}')
    assert ",64,192" in run("shapes --model=~ --m 1").stdout
    assert list(lttune.load("~/c.csv")) == list(lttune.load(home / "b.csv"))


@pytest.mark.parametrize("name", [None, 3, b"cache.csv", "a\0b"])
def test_what_is_no_name(name):
    with pytest.raises(lttune.Error, match="is not the name of a file"):
        lttune.load(name)


@pytest.mark.parametrize("name", [SHIPPED, Path(SHIPPED)], ids=["text", "path"])
def test_load_takes_a_shipped_name_unless_a_file_has_it(run, name):
    assert lttune.load(name).lookup(5, 4096, 4096).m == 8
    shutil.copy("paddle.csv", SHIPPED)
    assert len(lttune.load(name)) == 2


def test_a_shipped_cache_gives_its_shapes(run):
    def shapes(flags):
        return run(f"shapes {flags}").stdout.splitlines()

    joined, apart = shapes("--model llama-3.1-8b"), shapes("--model llama-3.1-8b --separate")
    assert sorted(shapes(f"--shapes {SHIPPED}")) == sorted({*joined, *apart})


def test_a_broken_link_is_not_replaced_by_the_shipped_cache_of_its_name(run):
    Path(SHIPPED).symlink_to("gone.csv")
    assert "No such file" in run(f"show {SHIPPED}", status=1).stderr
