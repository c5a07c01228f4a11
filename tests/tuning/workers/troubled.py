"""A recording as a GPU that misbehaves. Worker processes import this, so it imports no pytest."""

import faulthandler
import os
import signal
import time
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from lttune.cache.entry import Settings
from lttune.errors import CudaError, SetupError, TuningError
from lttune.tuning.backends.replay import ReplayBackend


def segfault():
    faulthandler.disable()
    os.kill(os.getpid(), signal.SIGSEGV)


def illegal_address():
    raise CudaError("an illegal memory access was encountered")


def hang():
    Path(f"hanging-{os.getpid()}").touch()
    time.sleep(600)


def killed_once():
    if not Path("was-killed").exists():
        Path("was-killed").touch()
        os.kill(os.getpid(), signal.SIGKILL)


def out_of_memory():
    raise TuningError("it needs 9,000 bytes of GPU memory, and 12 are free")


def fallen_off_the_bus():
    raise SetupError("the GPU has fallen off the bus")


class _TroubledTrack:
    def __init__(self, track, troubles):
        self.space, self.race, self.is_right = track.space, track.race, track.is_right
        self.is_shared, self.move = track.is_shared, track.move
        self._track, self._troubles = track, troubles

    def screen(self, plans, launches):
        for plan in filter(self._troubles.get, plans):
            self._troubles[plan]()
        return self._track.screen(plans, launches)


@dataclass
class Troubled:
    """Calling it makes the backend.

    `recordings` has one for each CUDA_VISIBLE_DEVICES, or one for all. A trouble strikes when its
    key comes up: a plan, an M, or a CUDA_VISIBLE_DEVICES with an M (0 for the start).
    """

    recordings: dict | Path
    troubles: dict = field(default_factory=dict)
    seconds_a_problem: float = 0
    log: Path | None = None  # Gets a line for each problem: the GPU, the parent's pid and M.

    def __call__(self):
        self._device = os.environ.get("CUDA_VISIBLE_DEVICES")
        self._strike((self._device, 0))
        paths = self.recordings
        path = paths[self._device] if isinstance(paths, dict) else paths
        self._backend = ReplayBackend(path, Settings())
        self.origin, self.fit = self._backend.origin, self._backend.fit
        self.prepare = self._backend.prepare
        return self

    def _strike(self, *keys):
        for key in filter(self.troubles.get, keys):
            self.troubles[key]()

    @contextmanager
    def open(self, problem):
        if self.log:
            with self.log.open("a") as log:
                log.write(f"{self._device} {os.getppid()} {problem.m}\n")
        self._strike(problem.m, (self._device, problem.m))
        time.sleep(self.seconds_a_problem)
        with self._backend.open(problem) as track:
            yield _TroubledTrack(track, self.troubles)
