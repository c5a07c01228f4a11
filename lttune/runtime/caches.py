"""Which cache a call uses: its own, else the file that LTTUNE_CACHE names."""

import os
from collections.abc import Callable
from functools import lru_cache
from typing import TypeVar

from lttune.cache.lookup import Cache, load
from lttune.errors import ArgumentError

CACHE_VARIABLE = "LTTUNE_CACHE"
# A cache, the name of its file, or nothing. A name is read once, and again on `reload`.
CacheInUse = Cache | str | bytes | None

# Every call looks the variable up, and os.environ.get would take a twentieth of the call's time.
_ENVIRONMENT = os.environ._data  # type: ignore[attr-defined]
_KEY = os.environ.encodekey(CACHE_VARIABLE)
# Enough for every M up to 4096 on four shapes of layer. Each takes about 3 KB.
_MAX_PREPARED = 2**14

_Prepared = TypeVar("_Prepared")
_loaded: dict[str, Cache] = {}
_forgetters: list[Callable[[], None]] = []


def cache_in_use(given: object) -> CacheInUse:
    if given is None:
        return _ENVIRONMENT.get(_KEY)  # type: ignore[no-any-return]
    if not isinstance(given, Cache):
        raise ArgumentError(f"cache must come from lttune.load or lttune.tune, not be {given!r}")
    return given


def load_once(name: str) -> Cache:
    if name not in _loaded:
        _loaded[name] = load(name)
    return _loaded[name]


def rows_of(in_use: CacheInUse) -> Cache | None:
    if isinstance(in_use, str | bytes):
        return load_once(os.fsdecode(in_use)) if in_use else None
    return in_use


def kept_until_reload(prepare: Callable[..., _Prepared]) -> Callable[..., _Prepared]:
    """Remember what is prepared from a cache's rows, for the most recent calls."""
    remembering = lru_cache(_MAX_PREPARED)(prepare)
    _forgetters.append(remembering.cache_clear)
    return remembering


def replace_rows(caches: dict[str, Cache]) -> None:
    """From now on, these names stand for these caches."""
    _loaded.update(caches)
    for forget in _forgetters:
        forget()


def reload() -> None:
    """Read again the files that are in use by name: LTTUNE_CACHE's, and those of layers.

    Later calls choose anew; a captured graph keeps its plans. If a file cannot be read, this
    raises and changes nothing.
    """
    replace_rows({name: load(name) for name in list(_loaded)})
