"""Small calls on the default stream, where an eager model's speed is the host's.

No graph can capture that stream, so a thread's calls can all use the same scratch memory. And a
model that runs again usually gets the same addresses again, so its launches need no packing.
"""

import threading
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

from lttune.cuda import driver
from lttune.cuda.arrays import ArrayKind
from lttune.cuda.functions import Packed, Tape

SCRATCH_BYTES = 8 * 2**20


class _Thread(threading.local):
    def __init__(self) -> None:
        self.scratch: dict[driver.Gpu, tuple[int, Any]] = {}  # Its address, and its array.


_thread = _Thread()


def _add_scratch(kind: ArrayKind, gpu: driver.Gpu) -> tuple[int, Any]:
    array = kind.empty((SCRATCH_BYTES,), (1,), kind.dtype("int8"))
    return _thread.scratch.setdefault(gpu, (kind.address(array), array))


@lru_cache(maxsize=4096)
def _packed(launch: Callable[..., None], scratch: int, *at: int) -> tuple[Packed, ...]:
    launch(tape := Tape(), at, scratch)
    return tuple(tape.launches)


def repeat(
    kind: ArrayKind, gpu: driver.Gpu, launch: Callable[..., None], at: Sequence[int]
) -> None:
    """`launch` must run nothing but Launchers."""
    scratch, _ = _thread.scratch.get(gpu) or _add_scratch(kind, gpu)
    for packed in _packed(launch, scratch, *at):
        packed.run()
