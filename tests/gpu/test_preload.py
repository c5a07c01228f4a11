"""Unchanged programs under `lttune run`, on a cache that was tuned on this GPU."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest

import lttune
from lttune.core.call import Call
from lttune.core.plan import LtPlan
from lttune.cuda.machine import machine_of
from lttune.ops.dense import lt_plans
from lttune.preload.library import library_path
from tests.cache.samples import LATE, write_cache
from tests.cpp.programs import build, cuda_flags
from tests.gpu.programs import ROOT
from tests.preload.counting import counts_in

# As in unchanged.py and unchanged.cpp.
SHAPE, SPLIT_SHAPE = (64, 1024, 2048), (64, 8192, 256)
SPLIT_K, IN_INT32 = 4, 2
SPLITTABLE = LtPlan(21, tile=15, stages=24)  # On an H100, should no pick of the heuristic be.
# Each section of unchanged.py, and what must become of its calls.
EXPECTED = {
    "first_call_in_a_capture": {"swapped": 40},
    "threads_and_streams": {"swapped": 100},
    "int_mm": {"swapped": 1},
    "untuned": {"the cache has no gemm row for this K and N": 1},
    "linear": {"swapped": 1},
    "linear_with_bias": {"swapped": 1},
    "accumulating": {"its alpha is not 1, or its beta not 0": 1},
    "scaled_mm": {"swapped": 1},
    "fast_accumulation": {"it asks for fast accumulation": 1},
    "cupy_dot": {"swapped": 1},
}


def has_row_scales(gpu):
    version = tuple(map(int, machine_of(gpu).cublaslt.split(".")))
    return gpu.arch == 90 and version >= (12, 9)


def needing_workspace(gpu, row):
    """The row, with some plan that cannot run unless it is lent workspace."""
    machine, call = machine_of(gpu), Call.dense(row.problem)
    for pick in *lt_plans.heuristic(machine, call, 0, 8), SPLITTABLE:
        plan = pick.changed({"split_k": SPLIT_K, "reduction": IN_INT32})
        if (fit := lt_plans.fit(machine, call, plan)) and fit.workspace_bytes:
            return row._replace(plan=plan, workspace_bytes=fit.workspace_bytes, tuned_at=LATE)
    raise AssertionError(f"none of the heuristic's picks can split K on {row.problem}")


@pytest.fixture(scope="module")
def prepared(gpu, tmp_path_factory):
    """The cache and the C++ program. The compiler works while the GPU tunes."""
    folder, source = tmp_path_factory.mktemp("run"), Path(__file__).with_name("unchanged.cpp")
    forms = [{}, {"dtype": "bf16"}, {"dtype": "bf16", "bias": True}, {"dtype": "fp16"}]
    forms += [{"dtype": "fp8", "scales": "row"}] * has_row_scales(gpu)
    with ThreadPoolExecutor() as pool:
        library = pool.submit(library_path)
        program = pool.submit(build, source, folder, "-O2", *cuda_flags())
        rows = [row for form in forms for row in lttune.tune([SHAPE], op="gemm", **form)]
    split = rows[0]._replace(problem=rows[0].problem._replace(k=SPLIT_SHAPE[1], n=SPLIT_SHAPE[2]))
    rows.append(needing_workspace(gpu, split))
    print(
        library.result(), *(f"{r.problem}: {r.plan}, {r.workspace_bytes} B" for r in rows), sep="\n"
    )
    return write_cache(folder / "cache.csv", rows), program.result()


def lttune_run(cache, *command):
    arguments = sys.executable, "-m", "lttune", "run", "--cache", cache, "--", *command
    return subprocess.run(arguments, cwd=ROOT, capture_output=True, text=True, timeout=45)


@pytest.fixture(scope="module")
def pytorch(prepared):
    done = lttune_run(prepared[0], sys.executable, "-m", "tests.gpu.unchanged")
    if "No module named 'torch'" in done.stderr:
        pytest.skip("PyTorch is not installed")
    return done


@pytest.mark.parametrize("section", EXPECTED)
def test_a_pytorch_program(gpu, pytorch, section):
    if section in ("scaled_mm", "fast_accumulation") and not has_row_scales(gpu):
        pytest.skip("cuBLASLt has no scales for each row here")
    lines = [json.loads(line) for line in pytorch.stdout.splitlines() if line.startswith("[")]
    outcomes = {name: (counts, error) for name, counts, error in lines}
    assert section in outcomes, pytorch.stderr
    counts, error = outcomes[section]
    assert not error, f"{counts}\n{error}"
    assert counts == EXPECTED[section]


def test_pytorch_exits_cleanly_before_the_report(pytorch):
    assert pytorch.returncode == 0, pytorch.stderr
    assert counts_in(pytorch.stderr)["swapped"] >= 140, pytorch.stderr


def test_a_cpp_program_across_a_reset_of_the_device(prepared):
    done = lttune_run(*prepared)
    alone = partial(subprocess.run, prepared[1], capture_output=True, timeout=20)
    outcome = done.returncode, counts_in(done.stderr)
    assert outcome == (0, {"swapped": 2}), f"{done.stderr}Without lttune: {alone()}"
