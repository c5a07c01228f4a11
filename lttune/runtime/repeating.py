"""Calls on the default stream, where an eager model's speed is the host's.

No graph can capture that stream, so a thread's small calls can all use the same scratch memory.
And a model that runs again usually gets the same addresses again, so its launches need no packing.
"""

import threading
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from lttune.cuda import driver
from lttune.cuda.arrays import ArrayKind
from lttune.cuda.functions import Packed, Tape

SCRATCH_BYTES = 8 * 2**20


class _Thread(threading.local):
    def __init__(self) -> None:
        self.scratch: dict[driver.Gpu, int] = {}
        self.arrays: list[Any] = []  # They own that memory.


thread = _Thread()


def add_scratch(kind: ArrayKind, gpu: driver.Gpu) -> int:
    thread.arrays.append(array := kind.empty((SCRATCH_BYTES,), (1,), kind.dtype("int8")))
    return thread.scratch.setdefault(gpu, kind.address(array))


@lru_cache(maxsize=4096)
def packed(launch: Callable[..., None], scratch: int, *at: int) -> tuple[Packed, ...]:
    """`launch` must run nothing but Launchers."""
    launch(tape := Tape(), at, scratch)
    return tuple(tape.launches)
