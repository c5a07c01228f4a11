"""What importing costs, and whether a wheel works away from the checkout."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
HEAVY = {"click", "cupy", "numpy", "pandas", "rich", "torch"}


def python(*arguments, cwd, package):
    """Run a fresh interpreter that finds lttune in `package` first."""
    result = subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=cwd,
        env=os.environ | {"PYTHONPATH": str(package)},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.parametrize(
    "use",
    ["pass", "assert lttune.load('caches/h100-llama-3.1-8b.csv').lookup(5, 4096, 4096).m == 8"],
)
def test_reading_a_cache_imports_nothing_heavy(use):
    modules = python(
        "-c", f"import sys, lttune; {use}; print(*sys.modules)", cwd=ROOT, package=ROOT
    )
    assert HEAVY.intersection(modules.split()) == set()


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """The folder of an unpacked wheel, which `build` makes from the source archive."""
    folder = tmp_path_factory.mktemp("wheel")
    python("-m", "build", "--no-isolation", "--outdir", folder, ROOT, cwd=folder, package=folder)
    (wheel,) = folder.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(folder / "site")
    return folder / "site"


@pytest.mark.parametrize("name", ["caches", "cuda_src", "shapes"])
def test_the_wheel_holds_the_data(installed, name):
    shipped, ours = (
        {path.name for path in (parent / name).iterdir() if path.suffix != ".lock"}
        for parent in (installed / "lttune", ROOT)
    )
    assert shipped == ours


def test_the_wheel_declares_the_command(installed):
    (entry_points,) = installed.glob("*.dist-info/entry_points.txt")
    assert "lttune = lttune.cli:main" in entry_points.read_text()


def test_the_wheel_works_outside_the_checkout(installed, tmp_path):
    def run(*arguments):
        return python(*arguments, cwd=tmp_path, package=installed)

    compile_one = (
        "from lttune.cuda import nvrtc; nvrtc.compile_build(nvrtc.Build('checking/bench'), 80); "
        "print(nvrtc.data_folder('cuda_src'))"
    )
    assert Path(run("-c", compile_one).strip()) == installed / "lttune" / "cuda_src"
    assert len(run("-m", "lttune", "shapes", "--model", "llama-3.1-8b").splitlines()) == 1 + 148
    found = run("-m", "lttune", "lookup", "h100-llama-3.1-8b", 5, 4096, 4096)
    assert found.startswith("gemm M=8 K=4096 N=4096")
    run("-m", "lttune", "tune", "--replay", ROOT / "tests/data/h100-trials.csv.gz")
    assert "replayed" in run("-m", "lttune", "show", "lttune-cache.csv")
