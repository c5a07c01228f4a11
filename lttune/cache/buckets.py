"""The shapes on which Paddle's runtime may run a row's algorithm.

Paddle remembers the first algorithm that it finds for a bucket: M, K and N rounded up to powers
of two. It then uses it for every shape of that bucket, and throws if cuBLASLt refuses.
"""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from lttune.core.problem import Shape

Layer = tuple[int, int]  # K and N

# Repeat calls in Paddle get this much, whatever the row says.
WORKSPACE_BYTES = 32 * 2**20
# The last row of a layer serves any larger M; this stands for "any".
ANY_M = 2**20
_SMALLEST_BUCKET = 32
_PROBES = 32


def bucket(size: int) -> int:
    return max(_SMALLEST_BUCKET, 1 << (size - 1).bit_length())


@dataclass(frozen=True)
class Reach:
    """A range of M on each of some layers."""

    low_m: int
    high_m: int
    layers: frozenset[Layer]

    def __str__(self) -> str:
        layers = " ".join(f"{k}x{n}" for k, n in sorted(self.layers))
        return f"M={self.low_m}..{self.high_m} {layers}"

    def is_within(self, checked_for: str) -> bool:
        """Whether this lies inside the reach that was written as `checked_for`."""
        match = re.fullmatch(r"M=(\d{1,10})\.\.(\d{1,10}) (.*)", checked_for)
        if not match or not int(match[1]) <= self.low_m <= self.high_m <= int(match[2]):
            return False
        return {f"{k}x{n}" for k, n in self.layers} <= set(match[3].split())

    def probes(self) -> list[Shape]:
        """Every M of a short range; of a long one its start, its end and odd steps between."""
        step = (self.high_m - self.low_m) // _PROBES | 1
        ms = {*range(self.low_m, self.high_m, step), self.low_m + 1, self.high_m}
        ms |= {
            1 << power for power in range((self.low_m - 1).bit_length(), self.high_m.bit_length())
        }
        return [Shape(m, k, n) for m in sorted(ms, reverse=True) for k, n in sorted(self.layers)]


def reaches(shapes: Iterable[Shape]) -> dict[Shape, Reach]:
    """The reach of each row in a Paddle file of these shapes."""
    tuned_ms: dict[Layer, set[int]] = defaultdict(set)
    for shape in shapes:
        tuned_ms[shape.k, shape.n].add(shape.m)
    sharers: dict[Layer, set[Layer]] = defaultdict(set)
    for k, n in tuned_ms:
        sharers[bucket(k), bucket(n)].add((k, n))
    bucket_layers = {key: frozenset(layers) for key, layers in sharers.items()}

    found = {}
    for (k, n), ms in tuned_ms.items():
        below, last = 0, max(ms)
        for m in sorted(ms):
            first_bucket = bucket(below + 1)
            low_m = 1 if first_bucket == _SMALLEST_BUCKET else first_bucket // 2 + 1
            high_m = max(ANY_M, bucket(m)) if m == last else bucket(m)
            found[Shape(m, k, n)] = Reach(low_m, high_m, bucket_layers[bucket(k), bucket(n)])
            below = m
    return found
