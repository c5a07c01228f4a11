"""A worker process. It answers its supervisor over the connection that its argument names."""

import os
import sys
import threading
import warnings
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from multiprocessing.connection import Connection

from lttune.core.plan import Plan
from lttune.errors import CacheWarning, CudaError, Error, TuningError
from lttune.tuning.backends.backend import Launches
from lttune.tuning.workers.guard import Crash, Fault, GuardedBackend, Probe
from lttune.tuning.workers.worker import InlineWorker, Job, Outcome, Recipe

_PROBE_LAUNCHES = Launches(3, 1)


class _Child:
    def __init__(self, recipe: Recipe, connection: Connection) -> None:
        self._guard = GuardedBackend(recipe.make_backend(), connection.send)
        self._worker = InlineWorker(replace(recipe, make_backend=lambda: self._guard))
        self.origin = self._worker.start()

    def answer(self, request: Job | Probe, faults: Mapping[Plan, Fault]) -> Outcome:
        self._guard.faults = faults
        if isinstance(request, Probe):
            with suppress(TuningError), self._guard.open(request.problem) as track:
                track.screen([request.plan], _PROBE_LAUNCHES)
            return Outcome()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", CacheWarning)
            outcome = self._worker.tune(request)
        return replace(outcome, warnings=[*(str(w.message) for w in caught), *outcome.warnings])


def _serve(connection: Connection) -> None:
    try:
        child = _Child(connection.recv(), connection)
        connection.send(child.origin)
        while True:
            connection.send(child.answer(*connection.recv()))
    except CudaError as error:
        # After a fault every later call in the process fails, so it must end.
        connection.send(Crash(str(error)))
    except Error as error:
        connection.send(error)


def _end_with_parent() -> None:
    """Standard input closes however the parent ends, even while a kernel hangs here."""
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


if __name__ == "__main__":
    threading.Thread(target=_end_with_parent, daemon=True).start()
    try:
        _serve(Connection(int(sys.argv[1])))
    except (EOFError, ConnectionError):
        os._exit(1)
