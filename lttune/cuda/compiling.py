"""Getting a GPU's compiled kernels: now, many at once, or in the background.

A background thread only runs NVRTC and writes a file. It makes no call to the driver, so it
cannot break another thread's graph capture; the thread that launches a kernel also loads it.
"""

import atexit
import os
import threading
import warnings
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache

from lttune.core.forks import after_fork
from lttune.cuda import nvrtc, store
from lttune.cuda.driver import Gpu
from lttune.cuda.nvrtc import Build
from lttune.errors import Error, FileError

_CORES = os.cpu_count() or 1
# Beside a server, which needs the other cores, and beside a tuner, which needs one.
_FEW_THREADS, _MANY_THREADS = max(1, min(4, _CORES // 2)), max(1, 3 * _CORES // 4)

_cubins: dict[tuple[Gpu, Build], bytes] = {}


def _job(gpu: Gpu, build: Build) -> tuple[Build, int]:
    if gpu.real_arch:
        build = build._replace(macros=(*build.macros, ("LTTUNE_ARCH", gpu.arch)))
    return build, gpu.real_arch or gpu.arch


@cache
def _warn_once(message: str) -> None:
    warnings.warn(f"{message}. Each run compiles its kernels again", RuntimeWarning, stacklevel=2)


def cubin(gpu: Gpu, build: Build) -> bytes:
    if (gpu, build) not in _cubins:
        job = _job(gpu, build)
        make = cache(lambda: nvrtc.compile_build(*job)[0])
        try:
            _cubins[gpu, build] = store.kept(nvrtc.file_name(*job), make)
        except FileError as error:
            _warn_once(str(error))
            _cubins[gpu, build] = make()
    return _cubins[gpu, build]


def compile_all(gpu: Gpu, builds: Iterable[Build]) -> None:
    """Wait for them all. NVRTC runs without the interpreter's lock, so this uses every core."""
    if missing := [build for build in dict.fromkeys(builds) if (gpu, build) not in _cubins]:
        with ThreadPoolExecutor(_CORES) as pool:
            list(pool.map(cubin, [gpu] * len(missing), missing))


class _Background:
    def __init__(self) -> None:
        self.jobs: dict[tuple[Gpu, Build], threading.Thread] = {}
        self._few, self._many = map(threading.Semaphore, (_FEW_THREADS, _MANY_THREADS))
        self._is_stopping = False

    def start(self, gpu: Gpu, build: Build, is_urgent: bool) -> None:
        given = gpu, build, self._many if is_urgent else self._few
        job = threading.Thread(None, self._run, "lttune-compile", given, daemon=True)
        if self.jobs.setdefault((gpu, build), job) is job:
            with suppress(RuntimeError):  # No thread can start; the caller then compiles.
                job.start()

    def _run(self, gpu: Gpu, build: Build, turns: threading.Semaphore) -> None:
        # An error comes again, to a caller, when the kernel is loaded.
        with turns, suppress(Error):
            if not self._is_stopping:
                cubin(gpu, build)

    def stop(self) -> None:
        """Drop what is queued, and finish what has begun: NVRTC must not be unloaded mid-run."""
        self._is_stopping = True
        for job in list(self.jobs.values()):
            if job.is_alive():
                job.join()


_background = _Background()
atexit.register(_background.stop)
# A child has none of its parent's threads, and must not wait for their turns.
after_fork(lambda: _Background.__init__(_background))


def start(gpu: Gpu, builds: Iterable[Build], is_urgent: bool = False) -> None:
    """Compile in the background those that are not ready; if urgent, on most of the cores."""
    for build in builds:
        if (gpu, build) not in _background.jobs and not is_ready(gpu, build):
            _background.start(gpu, build, is_urgent)


def is_ready(gpu: Gpu, build: Build) -> bool:
    """Whether there is no compiler to wait for."""
    if (gpu, build) in _cubins:
        return True
    if job := _background.jobs.get((gpu, build)):
        return not job.is_alive()
    return os.access(f"{store.kernel_folder()}/{nvrtc.file_name(*_job(gpu, build))}", os.R_OK)
