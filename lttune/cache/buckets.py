"""The shapes on which Paddle's runtime may run a row's algorithm.

Paddle remembers the first algorithm that it finds for a bucket: M, K and N rounded up to powers
of two. It then uses it for every shape of that bucket, and throws if cuBLASLt refuses.

So a file that we write has one row for each bucket of a layer: that of the largest tuned M. Its
plan needs no more tiles at any smaller M, while a smaller M's plan may spill into another wave.
"""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from lttune.core.problem import Shape

Layer = tuple[int, int]  # K and N

# Repeat calls in Paddle get this much, whatever the row says.
WORKSPACE_BYTES = 4 * 2**20
_WITHIN = f"workspace={WORKSPACE_BYTES // 2**20}MiB"
# The last row of a layer serves any larger M; this stands for "any".
ANY_M = 2**20
_SMALLEST_BUCKET = 32
_PROBES = 32


def bucket(size: int) -> int:
    return max(_SMALLEST_BUCKET, 1 << (size - 1).bit_length())


def _bucket_start(m: int) -> int:
    return 1 if m <= _SMALLEST_BUCKET else bucket(m) // 2 + 1


@dataclass(frozen=True)
class Reach:
    """A range of M on each of some layers, within Paddle's workspace."""

    low_m: int
    high_m: int
    layers: frozenset[Layer]

    def __str__(self) -> str:
        layers = " ".join(f"{k}x{n}" for k, n in sorted(self.layers))
        return f"M={self.low_m}..{self.high_m} {layers} {_WITHIN}"

    def is_within(self, checked_for: str) -> bool:
        """Whether this lies inside the reach that was written as `checked_for`."""
        match = re.fullmatch(r"M=(\d{1,10})\.\.(\d{1,10}) (.*)", checked_for)
        if not match or not int(match[1]) <= self.low_m <= self.high_m <= int(match[2]):
            return False
        return {_WITHIN, *(f"{k}x{n}" for k, n in self.layers)} <= set(match[3].split())

    def buckets(self) -> list["Reach"]:
        """Its parts, one for each bucket of M."""
        powers = range(bucket(self.low_m).bit_length() - 1, bucket(self.high_m).bit_length())
        return [Reach(_bucket_start(1 << power), 1 << power, self.layers) for power in powers]

    def probes(self) -> list[Shape]:
        """Every M of a short range; of a long one its start, its end and odd steps between."""
        step = (self.high_m - self.low_m) // _PROBES | 1
        ms = {*range(self.low_m, self.high_m, step), self.low_m + 1, self.high_m}
        ms |= {
            1 << power for power in range((self.low_m - 1).bit_length(), self.high_m.bit_length())
        }
        return [Shape(m, k, n) for m in sorted(ms, reverse=True) for k, n in sorted(self.layers)]


def reaches(shapes: Iterable[Shape]) -> dict[Shape, Reach]:
    """The reach of each row in a Paddle file of these shapes, were it its bucket's row."""
    tuned_ms: dict[Layer, set[int]] = defaultdict(set)
    for shape in shapes:
        tuned_ms[shape.k, shape.n].add(shape.m)
    sharers: dict[Layer, set[Layer]] = defaultdict(set)
    for k, n in tuned_ms:
        sharers[bucket(k), bucket(n)].add((k, n))
    bucket_layers = {key: frozenset(layers) for key, layers in sharers.items()}

    found = {}
    for (k, n), ms in tuned_ms.items():
        largest_in = {bucket(m): m for m in sorted(ms)}
        layers, last_top, spans, below = bucket_layers[bucket(k), bucket(n)], max(largest_in), {}, 0
        for top, largest in largest_in.items():
            # An M just above the previous row gets this one, and then so does its whole bucket.
            high_m = max(ANY_M, top) if top == last_top else top
            spans[top], below = Reach(_bucket_start(below + 1), high_m, layers), largest
        found.update({Shape(m, k, n): spans[bucket(m)] for m in ms})
    return found
