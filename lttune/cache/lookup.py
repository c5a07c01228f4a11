"""A cache in memory, and the rule that picks a row."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import groupby
from operator import attrgetter

from lttune.cache.entry import Entry, Key
from lttune.cache.reading import read
from lttune.core.dtypes import dtype_name
from lttune.core.resources import FilePath, cache_path
from lttune.errors import ArgumentError

ON_MISMATCH = ("default", "use", "error")
# Answers kept for repeated lookups; a server meets a bounded set of shapes.
_MAX_REMEMBERED = 2**16


def newest(entries: Iterable[Entry]) -> list[Entry]:
    """One entry for each key: the one tuned last or, where the times tie, written last."""
    kept: dict[Key, Entry] = {}
    for entry in entries:
        key = entry.key
        rival = kept.setdefault(key, entry)
        if rival is not entry and entry.tuned_at >= rival.tuned_at:
            kept[key] = entry
    return list(kept.values())


def filtered(entries: Iterable[Entry], gpu: str | None, cublaslt: str | None) -> list[Entry]:
    """`gpu` is a GPU's name or, if no row has that name, a part of one."""
    kept = [entry for entry in entries if cublaslt in (None, entry.origin.cublaslt)]
    if gpu is not None:
        named = [entry for entry in kept if entry.origin.gpu == gpu]
        kept = named or [entry for entry in kept if gpu.lower() in entry.origin.gpu.lower()]
    return kept


def on_machine(entries: Iterable[Entry], gpu: str | None, cublaslt: str | None) -> list[Entry]:
    """The entries of the one machine that the filters leave."""
    kept = filtered(entries, gpu, cublaslt)
    if len(machines := {entry.origin.machine for entry in kept}) > 1:
        raise ArgumentError(
            f"rows of several machines fit: {'; '.join(sorted(machines))}. "
            "Choose one with gpu and cublaslt (--gpu and --cublaslt on the command line)"
        )
    return kept


def sweeps(entries: Iterable[Entry], out_dtype: str, variant: str) -> list[list[Entry]]:
    """Divide the rows of one operation, layer and machine into those that differ only in M.

    Roles go by their names, so the best comes first. Then come the asked output dtype and
    the asked variant.
    """

    def distance(entry: Entry) -> tuple[str, bool, bool, str, str]:
        has = entry.problem
        unlike = entry.role, has.out_dtype != out_dtype, has.variant != variant
        return *unlike, has.out_dtype, has.variant

    ordered = sorted(entries, key=lambda entry: (distance(entry), entry.m))
    return [list(rows) for _, rows in groupby(ordered, distance)]


def at_or_above(sweep: Sequence[Entry], m: int) -> Entry:
    """The row with the smallest M at or above `m`, else the largest."""
    return sweep[min(bisect_left(sweep, m, key=attrgetter("m")), len(sweep) - 1)]


def closest(entries: Sequence[Entry], m: int, out_dtype: str, variant: str) -> Entry | None:
    return at_or_above(sweeps(entries, out_dtype, variant)[0], m) if entries else None


class Cache:
    """Tuned plans. Iterating gives every entry."""

    def __init__(self, entries: Iterable[Entry] = (), on_mismatch: str = "default") -> None:
        if on_mismatch not in ON_MISMATCH:
            raise ArgumentError(f"on_mismatch must be one of {ON_MISMATCH}, not {on_mismatch!r}")
        self.on_mismatch = on_mismatch
        self._layers: dict[tuple[str, str, int, int], list[Entry]] = defaultdict(list)
        for entry in entries:
            problem = entry.problem
            self._layers[problem.op, problem.dtype, problem.k, problem.n].append(entry)
        self._answers: dict[tuple[object, ...], Entry | None] = {}

    @cached_property
    def _entries(self) -> list[Entry]:
        return [entry for layer in self._layers.values() for entry in newest(layer)]

    def __iter__(self) -> Iterator[Entry]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def _layer(self, op: str, dtype: str, k: int, n: int) -> list[Entry]:
        return newest(self._layers.get((op, dtype, k, n), ()))

    def lookup(
        self,
        m: int,
        k: int,
        n: int,
        *,
        dtype: str = "int8",
        op: str = "gemm",
        out_dtype: str | None = None,
        gpu: str | None = None,
        cublaslt: str | None = None,
        variant: str | None = None,
    ) -> Entry | None:
        """Return the row with the smallest tuned M at or above `m`, else the largest.

        Returns None if (K, N) was not tuned. Raises if rows of several GPUs or cuBLASLt
        versions fit; `gpu` and `cublaslt` choose among them.
        """
        question = m, k, n, dtype, op, out_dtype, gpu, cublaslt, variant
        try:
            return self._answers[question]
        except KeyError:
            pass
        dtype, out_dtype = dtype_name(dtype), out_dtype and dtype_name(out_dtype)
        layer = [
            e
            for e in self._layer(op, dtype, k, n)
            if out_dtype in (None, e.problem.out_dtype) and variant in (None, e.problem.variant)
        ]
        answer = closest(on_machine(layer, gpu, cublaslt), m, out_dtype or "bfloat16", "")
        if len(self._answers) >= _MAX_REMEMBERED:
            self._answers.clear()
        self._answers[question] = answer
        return answer


def load(path: FilePath, *, on_mismatch: str = "default") -> Cache:
    """Read one of our caches, Paddle's, or one that ships with lttune, as "h100-llama-3.1-8b".

    `on_mismatch` says what `gemm` and `gemm_dequant` do with a row of another GPU or cuBLASLt
    version: run the "default" plan, try to "use" the row, or raise an "error".
    """
    return Cache(read(cache_path(path)).entries, on_mismatch)
