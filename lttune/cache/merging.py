"""Joining caches."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from lttune.cache.reading import Contents, read
from lttune.cache.writing import CacheFile


class Merged(NamedTuple):
    kept: int
    superseded: int  # Rows that lost to a different row with their key; copies do not count.


class _Union(CacheFile):
    """A cache that reads as its own rows followed by those of other files.

    One rewrite under the lock then adds them all or none, and unlike `append` it can add columns.
    """

    def __init__(self, path: Path, others: Sequence[Contents]) -> None:
        super().__init__(path)
        self._others = others
        self.distinct_rows = 0

    def _read(self) -> Contents:
        own = super()._read()
        parts = own, *self._others
        entries = [entry for part in parts for entry in part.entries]
        columns = dict.fromkeys(name for part in parts for name in part.extra_columns)
        self.distinct_rows = len({entry._replace(extra=()) for entry in entries})
        return Contents(entries, True, list(columns), own.remarks)

    def _may_stay_untidy(self) -> bool:
        return False


def merge(inputs: Sequence[Path], output: Path) -> Merged:
    """Add the inputs' rows to `output`. Of rows with one key the newer wins, else the later."""
    union = _Union(output, [read(path) for path in inputs])
    kept = len(union.tidy())
    return Merged(kept, union.distinct_rows - kept)
