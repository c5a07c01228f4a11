"""Which cache a call uses: its own, else the file that LTTUNE_CACHE names."""

import os
from functools import cache

from lttune.cache.lookup import Cache, load
from lttune.errors import ArgumentError

CACHE_VARIABLE = "LTTUNE_CACHE"
# A cache, the name of its file, or nothing. A name is read once.
CacheInUse = Cache | str | None

load_once = cache(load)


def cache_in_use(given: object) -> CacheInUse:
    if given is None:
        return os.environ.get(CACHE_VARIABLE)
    if not isinstance(given, Cache):
        raise ArgumentError(f"cache must come from lttune.load or lttune.tune, not be {given!r}")
    return given


def rows_of(in_use: CacheInUse) -> Cache | None:
    if isinstance(in_use, str):
        return load_once(in_use) if in_use else None
    return in_use
