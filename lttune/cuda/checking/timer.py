"""Timing launches on the GPU's own clock, from a CUDA graph, so that no host time is counted."""

import statistics
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from lttune.cuda.checking.workbench import BUILD, Workbench
from lttune.cuda.functions import Function
from lttune.cuda.libraries import cupy_errors

# One clock reading for each burst's start and end, in all the graphs that are run together.
_MAX_READINGS = 2**16
_CALIBRATION_READINGS = 33
# L2 is not strictly least-recently-used, so it takes more than its size to empty it.
_FLUSH_L2_MULTIPLE = 2
# Processes that share a GPU take turns of about 2 ms, and most bursts fit into one. A watch does
# not. Nothing but another's turn stops it for this long.
_WATCH_NS, _TURN_NS = 3_000_000, 300_000


@dataclass(frozen=True)
class Burst:
    """Launches of one plan, back to back. `launch` gets a number that counts the launches."""

    launch: Callable[[int], None]
    timed: int
    untimed: int = 1  # Run first, to bring the code and the activations into the caches.


@dataclass(frozen=True)
class Recording:
    graph: Any
    first_reading: int
    counts: list[int]


class Timer:
    def __init__(self, bench: Workbench) -> None:
        self._bench = bench
        self._readings = bench.buffer("clock readings", 8 * _MAX_READINGS)
        clock = Function(bench.gpu, BUILD, 1, name="read_clock")
        self._read_clock = clock.launcher(1, ("nanoseconds",), {})
        self._longest_gap = bench.buffer("the longest gap", 8)
        watch = {"longest_gap_ns": self._longest_gap, "duration_ns": _WATCH_NS}
        self._watch = Function(bench.gpu, BUILD, 1, name="watch_clock").launcher(1, (), watch)
        flush_bytes = _FLUSH_L2_MULTIPLE * bench.gpu.l2_bytes
        self._flush = {"data": bench.buffer("L2 flush", flush_bytes), "count": flush_bytes // 16}
        self._used_readings = self._turn = 0
        # Two readings with nothing between them are this far apart; a burst is not charged for it.
        self._gap_ms = 0.0
        empty = self.record([Burst(lambda _: None, 1, 0)] * _CALIBRATION_READINGS, flush=False)
        self._gap_ms = statistics.median(self.run([empty, empty])[0])

    def watch(self) -> None:
        """Start to look for another process on the GPU. The host does not wait for that."""
        self._watch(self._bench.stream.ptr, ())

    def saw_another_process(self) -> bool:
        """During the last watch."""
        return int.from_bytes(self._bench.download(self._longest_gap, 8), "little") > _TURN_NS

    def reset(self) -> None:
        """Forget all recordings."""
        self._used_readings = 0

    def record(self, bursts: Sequence[Burst], *, flush: bool) -> Recording:
        """Capture the bursts in one graph. With `flush`, each run starts with an empty L2.

        Without, it is to run after the last recording, and counts its launches on from there.
        """
        stream, first, turn = self._bench.stream, self._used_readings, 0 if flush else self._turn

        def read_clock() -> None:
            address = self._readings + 8 * (self._used_readings % _MAX_READINGS)
            self._read_clock(stream.ptr, (address,))
            self._used_readings += 1

        with cupy_errors("capturing a CUDA graph"):
            stream.begin_capture()
            try:
                if flush:
                    blocks = 8 * self._bench.gpu.sm_count
                    self._bench.launch("read_through", blocks, BUILD, **self._flush)
                for burst in bursts:
                    for number in range(burst.untimed + burst.timed):
                        if number == burst.untimed:
                            read_clock()
                        burst.launch(turn + number)
                    read_clock()
                    turn += burst.untimed + burst.timed
            finally:
                graph = stream.end_capture()
            graph.upload(stream)
        self._turn = turn
        return Recording(graph, first, [burst.timed for burst in bursts])

    def run(self, recordings: Iterable[Recording]) -> list[list[float]]:
        """Run the graphs in this order. Returns milliseconds a launch, for each burst of each.

        Each starts as soon as it is given, so the next one can be recorded while it runs.
        """
        started = []
        with cupy_errors("launching a CUDA graph"):
            for recording in recordings:
                recording.graph.launch(self._bench.stream)
                started.append(recording)
        count = min(self._used_readings, _MAX_READINGS)
        nanoseconds = memoryview(self._bench.download(self._readings, 8 * count)).cast("Q")

        def time_ms(start: int, launches: int) -> float:
            elapsed = nanoseconds[(start + 1) % _MAX_READINGS] - nanoseconds[start % _MAX_READINGS]
            # Some GPUs' clocks tick only once a microsecond, and no launch takes no time.
            return max((elapsed / 1e6 - self._gap_ms) / launches, 1e-4)

        return [
            [time_ms(recording.first_reading + 2 * i, n) for i, n in enumerate(recording.counts)]
            for recording in started
        ]
