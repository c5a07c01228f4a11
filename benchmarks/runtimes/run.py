"""One PyTorch program with and without `lttune run`, after `lttune capture` and `lttune tune`.

python -m benchmarks.runtimes.run [FORM]... [--folder FOLDER]

Two copies of the program take turns on the GPU, and a speed-up is the median of ratios within
rounds. Both check every result against float64. Shapes in the folder's cache are not tuned again.
"""

import argparse
import json
import random
import select
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from lttune.preload.library import library_path
from lttune.workloads.models import model_layers

FORMS = "int_mm", "scaled_mm", "linear_bias", "linear"
SHAPES = [(m, k, n) for m in (32, 64, 128, 256, 512, 1024) for k, n in model_layers("qwen2.5-14b")]
UNTUNED_SHAPE = 32, 2048, 2048
LTTUNE = sys.executable, "-m", "lttune"
PROGRAM = sys.executable, "-m", "benchmarks.runtimes.unchanged_program"
ROUNDS, HOST_ROUNDS = 15, 11
STEP_LIMIT_S, ANSWER_LIMIT_S = 75, 30


def step(name, *arguments, stdin=""):
    started, command = time.perf_counter(), [*LTTUNE, name, *arguments]
    done = subprocess.run(
        command, input=stdin, capture_output=True, text=True, timeout=STEP_LIMIT_S
    )
    last_line = done.stderr.strip().rpartition("\n")[2]
    print(f"lttune {name}, {time.perf_counter() - started:.1f} s: {last_line}", flush=True)
    if done.returncode:
        raise SystemExit(done.stderr[-3000:])
    return done


def make_cache(forms, shapes_file, cache):
    calls = "".join(f"{json.dumps(['load', form, *shape])}\n" for form in forms for shape in SHAPES)
    print(step("capture", "-o", shapes_file, "--", *PROGRAM, stdin=calls).stderr, end="")
    tuned = step("tune", "--shapes", shapes_file, "--op", "gemm", "-o", cache)
    print(tuned.stderr.partition("\n")[0], flush=True)


class Side:
    def __init__(self, *command):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self.process = subprocess.Popen(command, text=True, **pipes)

    def ask(self, *request):
        print(json.dumps(request), file=self.process.stdin, flush=True)
        is_ready = select.select([self.process.stdout], [], [], ANSWER_LIMIT_S)[0]
        if not is_ready or not (line := self.process.stdout.readline()):
            self.process.kill()
            raise SystemExit(f"{self.process.args} did not answer {request}")
        return json.loads(line)


def in_turns(sides, method, rounds):
    """Each round's answers, without and with."""
    for _ in range(rounds):
        answers = {side: side.ask(method) for side in random.sample(sides, len(sides))}
        yield [answers[side] for side in sides]


def race(sides, form, shape):
    """The speed-up, and whether the result is as right as without."""
    for side in sides:
        side.ask("load", form, *shape)
    plain_error, error = (side.ask("record") for side in sides)
    rounds = list(in_turns(sides, "gpu_us", ROUNDS))
    speedup = statistics.median(plain / tuned for plain, tuned in rounds)
    times = (f"{statistics.median(us):.1f}" for us in zip(*rounds, strict=True))
    print(
        form,
        *shape,
        *times,
        f"{speedup:.3f}",
        f"{plain_error:.1e}",
        f"{error:.1e}",
        sep=",",
        flush=True,
    )
    return speedup, error == 0 if form == "int_mm" else error <= 1.5 * plain_error


def host_time(sides, form, shape):
    for side in sides:
        side.ask("load", form, *shape)
    plain, tuned = map(min, zip(*in_turns(sides, "host_us", HOST_ROUNDS), strict=True))
    return f"{tuned - plain:+.2f} us on {plain:.1f}"


def compare(sides, forms):
    print("form,M,K,N,without_us,with_us,speedup,error_without,error_with")
    results = {form: {shape: race(sides, form, shape) for shape in SHAPES} for form in forms}
    for form, by_shape in results.items():
        speedups = {shape: speedup for shape, (speedup, _) in by_shape.items()}
        worst, mean = min(speedups, key=speedups.get), statistics.geometric_mean(speedups.values())
        swapped, passed = (host_time(sides, form, shape) for shape in (SHAPES[0], UNTUNED_SHAPE))
        print(
            f"{form}: {mean:.3f}x (geomean of {len(speedups)}), from {speedups[worst]:.3f}x at "
            f"{worst} to {max(speedups.values()):.3f}x. "
            f"Host time a call: swapped {swapped}, not swapped {passed}",
            flush=True,
        )
    return [
        (f, shape) for f in forms for shape, (_, is_right) in results[f].items() if not is_right
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("forms", nargs="*", metavar="FORM", help=f"of {', '.join(FORMS)}; or all")
    parser.add_argument("--folder", type=Path, default=Path("build/run"), help="for the two files")
    arguments = parser.parse_args()
    forms, cache = arguments.forms or FORMS, arguments.folder / "cache.csv"
    arguments.folder.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor() as pool:
        library = pool.submit(library_path)
        make_cache(forms, arguments.folder / "shapes.csv", cache)
        library.result()
    sides = [Side(*PROGRAM), Side(*LTTUNE, "run", "--cache", cache, "--", *PROGRAM)]
    try:
        wrong = compare(sides, forms)
    finally:
        for side in sides:
            side.process.terminate()
            side.process.wait(ANSWER_LIMIT_S)
    if wrong:
        raise SystemExit(f"Wrong results under lttune run: {wrong}")
    print("Every int8 result is exact, and no float's error grew by over a half")


if __name__ == "__main__":
    main()
