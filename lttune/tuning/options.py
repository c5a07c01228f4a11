"""A sweep's choices, checked, and the workers that they call for."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from lttune.cache.entry import Settings
from lttune.core.dtypes import DEQUANT_DTYPES
from lttune.core.problem import Problem, Shape
from lttune.errors import ArgumentError
from lttune.ops import NAMES, problems_of
from lttune.tuning.backends.backend import Backend
from lttune.tuning.backends.live import LiveBackend
from lttune.tuning.backends.replay import ReplayBackend
from lttune.tuning.workers.devices import Devices, visible_devices
from lttune.tuning.workers.supervisor import Supervisor
from lttune.tuning.workers.worker import InlineWorker, Recipe, Worker

MAX_WORKSPACE_BYTES = 2**32


@dataclass(frozen=True)
class Options:
    settings: Settings
    ops: Sequence[str] = NAMES
    out_dtype: str = DEQUANT_DTYPES[0]
    constant_weights: bool = False
    force: bool = False
    trials: Path | None = None
    replay: Path | None = None
    devices: Devices | None = None
    ray: str | None = None
    shard: tuple[int, int] = 1, 1  # Its number, from 1, and the count.
    deadline: float | None = None  # On the clock of time.monotonic.
    isolated: bool = False  # Whether even a single GPU gets a worker process.
    needs_idle_gpu: bool = False  # Whether timings that stay erratic end the sweep.

    def __post_init__(self) -> None:
        if not self.ops or not set(self.ops) <= set(NAMES):
            raise ArgumentError(f"ops must be among {', '.join(NAMES)}, not {self.ops!r}")
        if self.out_dtype not in DEQUANT_DTYPES:
            raise ArgumentError(
                f"out_dtype must be one of {DEQUANT_DTYPES}, not {self.out_dtype!r}"
            )
        limit = self.settings.workspace_limit_bytes
        if not isinstance(limit, int) or not 0 <= limit <= MAX_WORKSPACE_BYTES:
            raise ArgumentError(f"the workspace must be from 0 to 4 GiB, not {limit!r} bytes")
        if self.ray is not None and self.devices:
            raise ArgumentError("give only one of --devices and --ray")

    def problems(self, shapes: Sequence[Shape]) -> list[Problem]:
        return problems_of(shapes, self.ops, self.out_dtype, self.constant_weights)

    def backend_maker(self) -> Callable[[], Backend]:
        if self.replay:
            return partial(ReplayBackend, self.replay.absolute(), self.settings)
        return partial(LiveBackend, self.settings)

    @contextmanager
    def workers(self, recording: ReplayBackend | None) -> Iterator[dict[str, Worker]]:
        """Unstarted workers by name. `recording` spares one in this process a second reading."""
        recipe = partial(
            Recipe, exhaustive=self.settings.exhaustive, keeps_trials=bool(self.trials)
        )
        remote = recipe(self.backend_maker())
        if self.ray is not None:
            from lttune.tuning.workers.ray_workers import ray_workers

            with ray_workers(self.ray, remote) as workers:
                yield workers
        elif self.devices:
            chosen = visible_devices(self.devices, is_replay=bool(self.replay))
            yield {f"GPU {number}": Supervisor(remote, name) for number, name in chosen.items()}
        elif self.deadline is not None or (self.isolated and not self.replay):
            # Only another process can be stopped in the middle of a kernel, or replaced on a fault.
            yield {"the GPU": Supervisor(remote)}
        else:
            yield {"the GPU": InlineWorker(recipe(lambda: recording) if recording else remote)}
