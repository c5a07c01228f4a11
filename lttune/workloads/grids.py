"""Lists of sizes, and the grids that they span."""

from collections.abc import Iterable, Sequence
from typing import Any

from lttune.core.problem import Shape, checked_size
from lttune.errors import ArgumentError

# At a few shapes a second, more than this is days of tuning.
MAX_SHAPES = 100_000

# From each M on, the step that Paddle's tuner takes.
_PADDLE_STEPS = {1: 1, 4: 4, 16: 16, 64: 32, 256: 64, 512: 128, 1024: 1024, 8192: 4096}


def paddle_ms(first: int = 1, last: int = 32768) -> list[int]:
    """The values of M that Paddle's tuner visits: 37 of them by default."""
    ms, m = [], first
    while m <= last:
        ms.append(m)
        m += max(step for start, step in _PADDLE_STEPS.items() if start <= m)
    return ms


def check_count(count: int) -> None:
    if count > MAX_SHAPES:
        raise ArgumentError(f"the workload has over {MAX_SHAPES} shapes, which is the limit")


def parse_list(name: str, text: str) -> list[int]:
    """Read `1,2,8`, an inclusive `START:STOP:STEP`, or a mix, as values of M, K or N."""
    sizes: list[int] = []
    for item in filter(None, map(str.strip, text.split(","))):
        parts = [part.strip() for part in item.split(":")]
        if len(parts) > 3 or not all(part.removeprefix("-").isdecimal() for part in parts):
            raise ArgumentError(f"{item!r} is neither a whole number nor START:STOP:STEP")
        if any(part.startswith("0") and len(part) > 1 for part in parts):
            raise ArgumentError(f"{item!r} starts with 0: write numbers without digit separators")
        numbers = [int(part[:20]) for part in parts]
        step = numbers.pop() if len(numbers) == 3 else 1
        start, stop = checked_size(name, numbers[0]), checked_size(name, numbers[-1])
        if step < 1:
            raise ArgumentError(f"the step of {item} must be at least 1")
        if stop < start:
            raise ArgumentError(f"the range {item} is empty: its stop is below its start")
        values = range(start, stop + 1, step)
        check_count(len(sizes) + len(values))
        sizes += values
    if not sizes:
        raise ArgumentError(f"the list of {name} is empty")
    return list(dict.fromkeys(sizes))


def grid(ms: Sequence[int], layers: Iterable[tuple[Any, ...]], *form: str) -> list[Shape]:
    """Every M on every distinct (K, N). The `form` is that of all, or follows each one's N."""
    distinct: dict[tuple[Any, ...], None] = {}
    for layer in layers:
        distinct[layer] = None
        check_count(len(ms) * len(distinct))
    return [Shape.checked(m, *layer, *form) for layer in distinct for m in ms]
