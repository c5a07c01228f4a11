"""Supervisors as Ray actors, one for each GPU of a cluster."""

import logging
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import urlsplit

from lttune.cache.entry import Origin
from lttune.errors import ArgumentError, Error, SetupError, WorkerError
from lttune.tuning.workers.supervisor import Supervisor
from lttune.tuning.workers.worker import Job, Outcome, Recipe, Worker

try:
    import ray
except ImportError as error:
    raise SetupError("--ray needs Ray; in lttune's checkout, run: pip install '.[ray]'") from error

_CONNECT_LIMIT_S = 10
# Another job may take a free GPU before our actor gets it, and Ray would wait for ever.
_START_LIMIT_S = 180


def _answer(reference: Any, limit_s: float | None = None) -> Any:
    try:
        return ray.get(reference, timeout=limit_s)
    except ray.exceptions.GetTimeoutError:
        raise WorkerError(f"Ray did not start it within {limit_s} s") from None
    except ray.exceptions.RayError as error:
        if isinstance(cause := getattr(error, "cause", None), Error):
            raise cause from None
        sentence = str(error).strip().splitlines()[-1].partition(". ")[0]
        raise WorkerError(f"Ray lost it: {sentence}") from error


class _RayWorker:
    def __init__(self, recipe: Recipe) -> None:
        # Ray sets the actor's CUDA_VISIBLE_DEVICES, which its process inherits.
        self._actor: Any = ray.remote(Supervisor).options(num_gpus=1, num_cpus=0).remote(recipe)

    def start(self) -> Origin:
        origin: Origin = _answer(self._actor.start.remote(), _START_LIMIT_S)
        return origin

    def tune(self, job: Job) -> Outcome:
        outcome: Outcome = _answer(self._actor.tune.remote(job))
        return outcome

    def stop(self) -> None:
        ray.kill(self._actor)


def _check_listening(address: str) -> None:
    """Ray itself retries a wrong address for minutes."""
    try:
        parts = urlsplit(f"//{address}")
        host, port = parts.hostname, parts.port
    except ValueError:
        host = port = None
    if not host or not port:
        raise ArgumentError(f"--ray takes auto or HOST:PORT, not {address!r}")
    socket.create_connection((host, port), _CONNECT_LIMIT_S).close()


@contextmanager
def ray_workers(address: str, recipe: Recipe) -> Iterator[dict[str, Worker]]:
    """Join a running cluster. It is never started from here."""
    try:
        if address != "auto":
            _check_listening(address)
        ray.init(address, logging_level=logging.ERROR)
    except OSError as error:
        raise SetupError(f"cannot join the Ray cluster at {address}: {error}") from error
    try:
        if not (count := int(ray.available_resources().get("GPU", 0))):
            raise SetupError(f"the Ray cluster at {address} has no free GPU")
        yield {f"Ray worker {number}": _RayWorker(recipe) for number in range(count)}
    finally:
        ray.shutdown()
