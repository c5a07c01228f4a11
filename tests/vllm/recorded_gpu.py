"""The GPU that a server tunes on. Worker processes import this, so it imports no pytest."""

from dataclasses import dataclass, replace
from pathlib import Path

from lttune.cache.entry import Settings, Source
from lttune.errors import SetupError
from lttune.tuning.backends.replay import ReplayBackend


@dataclass
class RecordedGpu:
    """Calling it makes the backend, and leaves a line in `starts`."""

    recording: Path
    name: str
    starts: Path

    def __call__(self):
        with self.starts.open("a") as starts:
            starts.write("started\n")
        if not self.recording.exists():
            raise SetupError("the GPU has fallen off the bus")
        backend = ReplayBackend(self.recording, Settings())
        backend.origin = replace(backend.origin, source=Source.MEASURED, gpu=self.name)
        return backend
