"""Paddle's two files, replayed by its rules, against what it runs with no file.

python -m benchmarks.tuner.paddle_files [--folder FOLDER]

A model of Paddle's reader picks each algorithm from the exported files, and every call gets 4 MiB.
With no file, Paddle passes no algorithm. The sweep goes one bucket past the reference set, as the
usual one does, because a layer's last row must also serve any larger M.
"""

import argparse
import time
from ctypes import byref, c_int32
from pathlib import Path

import cupy

import lttune
from benchmarks import harness
from lttune.cache import buckets, paddle_raw
from lttune.cli import main as lttune_command
from lttune.core.call import Call
from lttune.core.problem import Problem
from lttune.cuda import driver
from lttune.cuda.lt import algorithms, cublaslt
from lttune.cuda.lt.matmul import Descriptors
from tests.paddle.reader import PaddleReader, RawReader

TUNED_MS = *harness.REFERENCE_MS, 8192
# These run on the algorithm that was chosen at the top of their bucket.
INNER_MS = 48, 96, 192, 384, 768, 1536
ROUNDS = 9


def paddle_side(operands, algo):
    descriptors = Descriptors(Call.dense(Problem(operands.m, operands.k, operands.n)))
    handle, one, zero = cublaslt.handle(driver.current_gpu()), c_int32(1), c_int32(0)
    x, y, workspace = (array.data.ptr for array in (operands.x, operands.sums, operands.workspace))
    about = f"{operands.m, operands.k, operands.n} with {algo and algorithms.to_plan(algo)}"

    def side(w):
        operation, a, b, d, _ = descriptors.all
        cublaslt.call(
            "cublasLtMatmul", handle, operation, byref(one), w.data.ptr, a, x, b, byref(zero), y, d,
            y, d, algo and byref(algo), workspace, buckets.WORKSPACE_BYTES,
            cupy.cuda.get_current_stream().ptr, about=about,
        )  # fmt: skip

    return side


def race(shape, raw, columns):
    if (words := raw.words_for(*shape)) is None:
        raise SystemExit(f"The raw cache has no algorithm for {shape}")
    operands = harness.Operands(*shape)
    algos = {
        "raw": cublaslt.Algo(words),
        "columns": algorithms.to_algo(driver.current_gpu(), columns.row_for(*shape)),
        "no_file": None,
    }
    sides = {name: paddle_side(operands, algo) for name, algo in algos.items()}
    results = {}
    for name, side in sides.items():
        operands.sums.data.memset(0x55, operands.sums.nbytes)
        side(operands.weights[0])
        results[name] = operands.sums.copy()
    if wrong := [name for name in sides if (results[name] != results["no_file"]).any()]:
        raise SystemExit(f"{wrong} gave other sums than no file does on {shape}")
    return harness.race(sides, operands.weights, ROUNDS)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--folder", type=Path, default=Path("build/paddle"), help="for the files")
    folder = parser.parse_args().folder
    folder.mkdir(parents=True, exist_ok=True)
    cache, files = (
        folder / "cache.csv",
        {"paddle-raw": paddle_raw.FILE_NAME, "paddle": "paddle.csv"},
    )
    print(harness.machine(), flush=True)

    started = time.perf_counter()
    lttune.tune(harness.model_shapes(ms=TUNED_MS), op="gemm", path=cache)
    print(f"Tuned in {time.perf_counter() - started:.1f} s", flush=True)
    for file_format, name in files.items():
        arguments = ["export", str(cache), "--format", file_format, "-o", str(folder / name)]
        lttune_command(arguments, standalone_mode=False)
    raw = RawReader(folder / files["paddle-raw"], cublaslt.library().cublasLtGetCudartVersion())
    columns = PaddleReader(folder / files["paddle"])

    for title, ms in ("The reference set", harness.REFERENCE_MS), ("Inside buckets", INNER_MS):
        print(f"\n{title}, in microseconds")
        results = {}
        for shape in harness.model_shapes(ms=ms):
            results[shape] = race(shape, raw, columns)
            harness.print_row(shape, results[shape], with_header=len(results) == 1)
        for name in "raw", "columns":
            harness.print_speedup(results, name, "no_file")


if __name__ == "__main__":
    main()
