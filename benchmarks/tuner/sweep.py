"""Wall time and peak GPU memory of the Llama-3.1-8B sweep, Paddle's file included.

python -m benchmarks.tuner.sweep [FLAGS OF lttune tune]

The command runs as a new process, so start-up counts. Set LTTUNE_KERNEL_DIR to an empty folder to
time a first run. Needs nvidia-ml-py, and a machine whose first GPU is otherwise idle.
"""

import subprocess
import sys
import tempfile
import time

import pynvml

from lttune.workloads.request import Request

MODEL = "llama-3.1-8b"


def main():
    pynvml.nvmlInit()
    gpu = pynvml.nvmlDeviceGetHandleByIndex(0)
    idle_bytes = peak_bytes = pynvml.nvmlDeviceGetMemoryInfo(gpu).used
    with tempfile.TemporaryDirectory() as folder:
        files = ["-o", f"{folder}/cache.csv", "--paddle", f"{folder}/paddle.csv"]
        command = [sys.executable, "-m", "lttune", "tune", "--model", MODEL, *files, *sys.argv[1:]]
        started = time.perf_counter()
        with subprocess.Popen(command) as process:
            while process.poll() is None:
                peak_bytes = max(peak_bytes, pynvml.nvmlDeviceGetMemoryInfo(gpu).used)
                time.sleep(0.05)
        seconds = time.perf_counter() - started
    if process.returncode:
        raise SystemExit(process.returncode)

    operands = max(s.m * s.k + s.n * s.k + 4 * s.m * s.n for s in Request(model=MODEL).shapes())
    beyond = peak_bytes - idle_bytes - operands
    print(
        f"{pynvml.nvmlDeviceGetName(gpu)}: {seconds:.1f} s; peak memory is the largest problem's "
        f"operands ({operands / 2**30:.2f} GiB) plus {beyond / 2**30:.2f} GiB"
    )


if __name__ == "__main__":
    main()
