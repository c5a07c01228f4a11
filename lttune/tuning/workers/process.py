"""One worker process, from the outside: asking it, and noticing that it died or hangs."""

import multiprocessing
import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from lttune.core.plan import Plan
from lttune.errors import Error
from lttune.tuning.workers.guard import Crash, Running

# For loading libraries and compiling kernels, while no plan runs.
PREPARATION_LIMIT_S = 900.0
# A batch hangs once it has taken this long, plus what its launches take at this pace.
HANG_LIMIT_S, _SLOWEST_OPERATIONS_PER_S = 30.0, 1e12
# The driver can take a while to take a running kernel off the GPU.
_EXIT_LIMIT_S = 10.0


class Process:
    """It is a plain subprocess, as multiprocessing would import the user's script again."""

    def __init__(self, visible_device: str | None) -> None:
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))}
        if visible_device is not None:
            environment["CUDA_VISIBLE_DEVICES"] = visible_device
        self._connection, theirs = multiprocessing.Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "lttune.tuning.workers.child", str(theirs.fileno())],
                stdin=subprocess.PIPE,
                pass_fds=[theirs.fileno()],
                env=environment,
                start_new_session=True,  # Ctrl-C is the parent's to handle.
            )

    def ask(self, request: object, operations: int = 0) -> Any:
        """Return the answer, or a Crash once the process is gone. `operations` are a launch's."""
        suspects: Sequence[Plan] = ()
        limit_s = PREPARATION_LIMIT_S
        try:
            self._connection.send(request)
            while self._connection.poll(limit_s):
                if not isinstance(answer := self._connection.recv(), Running):
                    break
                suspects = answer.plans
                limit_s = HANG_LIMIT_S + answer.launches * operations / _SLOWEST_OPERATIONS_PER_S
            else:
                answer = Crash(f"it ran past the time limit of {limit_s:.0f} s")
        except (EOFError, OSError):
            answer = Crash(self._ending())
        if isinstance(answer, Crash | Error):
            self.kill()
        if isinstance(answer, Error):
            raise answer
        return answer._replace(suspects=suspects) if isinstance(answer, Crash) else answer

    def _ending(self) -> str:
        with suppress(subprocess.TimeoutExpired):
            if (status := self._process.wait(_EXIT_LIMIT_S)) < 0:
                return f"the worker was killed: {signal.strsignal(-status)}"
        return f"the worker ended with status {self._process.returncode}"

    def kill(self) -> None:
        self._process.kill()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_EXIT_LIMIT_S)
        if self._process.stdin:
            self._process.stdin.close()
