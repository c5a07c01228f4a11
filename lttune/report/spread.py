"""Many ratios, summed up."""

import statistics
from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class Spread:
    geomean: float
    min: float
    max: float

    @classmethod
    def of(cls, ratios: Iterable[float | None]) -> "Spread | None":
        """Of those that are known, if any is."""
        if not (known := list(filter(None, ratios))):
            return None
        return cls(statistics.geometric_mean(known), min(known), max(known))
