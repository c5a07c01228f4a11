"""A live backend on which one plan launches a kernel of misbehaving.cu. Workers import this."""

from contextlib import contextmanager
from pathlib import Path

import numpy

from lttune.cache.entry import Settings
from lttune.cuda import nvrtc
from lttune.cuda.libraries import load_cupy
from lttune.tuning.backends.live import LiveBackend

# An absolute path takes the place of the folder cuda_src.
BUILD = nvrtc.Build(str(Path(__file__).with_suffix("")))


class Misbehaving(LiveBackend):
    def __init__(self, victim, kernel, argument, cubin):
        super().__init__(Settings())
        self._victim, self._argument = victim, argument
        with self.gpu.active():
            self._module = load_cupy().RawModule(path=str(cubin))
            self._kernel = self._module.get_function(kernel)

    @contextmanager
    def open(self, problem):
        with super().open(problem) as track:
            honest = track.rig.launcher
            track.rig.launcher = lambda plan: self._launch if plan == self._victim else honest(plan)
            yield track

    def _launch(self, _turn):
        with self.bench.stream:
            self._kernel((1,), (1,), (numpy.uint64(self._argument),))
