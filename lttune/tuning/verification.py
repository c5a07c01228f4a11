"""Rerunning a cache's rows, to see whether they can still be trusted on this machine."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from enum import StrEnum
from typing import NamedTuple

from lttune.cache.entry import DEFAULT_WORKSPACE_BYTES, Entry, Role, Settings
from lttune.cache.selection import belongs, nearest_machine
from lttune.core.dtypes import DEQUANT_DTYPES
from lttune.core.problem import Problem, Shape
from lttune.core.variant import Variant, checked_form
from lttune.errors import ArgumentError, TuningError
from lttune.ops import operation_of, problems_of
from lttune.ops.operation import POWER_SWAY
from lttune.tuning.backends.backend import Backend, Track
from lttune.tuning.options import MAX_WORKSPACE_BYTES
from lttune.tuning.search import race
from lttune.tuning.search.screening import Screening
from lttune.tuning.staleness import plan_is_gone
from lttune.tuning.workers import schedule

# A row is slower if it loses by more than the power limit's sway in each of so many races, as one
# chance loss in hundreds of rows would stop a deployment.
_RACES = 3
# Those races share one moment's heat, neighbours and buffers, which can sway them all alike. So a
# row that lost them is only a suspect: when the others are done, and the card has had a rest, it is
# set up and raced afresh. It is slower if it loses each time.
_SECOND_LOOKS, _REST_S = 2, 1.0
_MAX_NAMES = 3


class Verdict(StrEnum):
    INVALID = "invalid"
    WRONG = "wrong"
    STALE = "stale"
    SLOWER = "slower"


class Finding(NamedTuple):
    entry: Entry
    verdict: Verdict
    detail: str

    def __str__(self) -> str:
        role = f" (for {reader})" if (reader := self.entry.role.reader) else ""
        return f"{self.verdict:7}  {self.entry.problem}{role}, {self.entry.plan}: {self.detail}"


class UntunedLayer(NamedTuple):
    shape: Shape  # Its M does not count.
    names: Sequence[str]

    def __str__(self) -> str:
        form = " ".join(filter(None, self.shape.form))
        more = len(self.names) - _MAX_NAMES
        names = ", ".join(self.names[:_MAX_NAMES]) + f" and {more} more" * (more > 0)
        return f"missing  {form} K={self.shape.k} N={self.shape.n}: no rows for {names}"


def _layer(of: Shape | Problem) -> tuple[object, ...]:
    """A row serves a layer whether or not it was tuned for constant weights."""
    return of.k, of.n, of.dtype, Variant.of(of.variant)._replace(constant_weights=False)


def _is_known(p: Problem) -> bool:
    out_dtype = p.out_dtype if p.out_dtype in DEQUANT_DTYPES else DEQUANT_DTYPES[0]
    try:
        shape = Shape.checked(p.m, p.k, p.n, *checked_form(p.dtype, p.out_dtype, p.variant))
        return p in problems_of([shape], [p.op], out_dtype, Variant.of(p.variant).constant_weights)
    except ArgumentError:
        return False


def _slowdown(track: Track, screening: Screening, entry: Entry) -> float | None:
    """The plan's time over the default's, if it loses every race."""
    problem, plan, default, losses = entry.problem, entry.plan, screening.default, []
    goal = operation_of(problem).goals([problem])[problem][0]
    races = race.Races(track, screening.best_ms, goal.load_ms)
    for _ in range(_RACES):
        gain, margin = races.duel(plan, default).gain(plan, default)
        if -gain <= max(POWER_SWAY, margin):
            return None
        losses.append(-gain)
    return 1 + min(losses)


def _rerun(track: Track, entries: Sequence[Entry]) -> Iterator[Finding]:
    screening = Screening(track)
    # Beside a best row, any other is known to be a second choice.
    in_use = min(entries, key=lambda entry: entry.role is not Role.BEST)
    for entry in entries:
        if plan_is_gone(entry) and not track.space.fit(entry.plan):
            yield Finding(entry, Verdict.STALE, "this lttune has no such kernel or tile")
        elif not screening.runs(entry.plan):
            yield Finding(entry, Verdict.INVALID, screening.failures[entry.plan].reason)
        elif not track.is_right(entry.plan):
            yield Finding(entry, Verdict.WRONG, "its output differs from the reference")
        elif entry is in_use and (slowdown := _slowdown(track, screening, entry)):
            detail = f"it takes {slowdown:.2f} times as long as the default, {screening.default}"
            yield Finding(entry, Verdict.SLOWER, detail)


def _findings(backend: Backend, problem: Problem, entries: Sequence[Entry]) -> list[Finding]:
    try:
        with backend.open(problem) as track:
            return list(_rerun(track, entries))
    except TuningError as error:
        return [Finding(entry, Verdict.INVALID, str(error)) for entry in entries]


def _confirmed(backend: Backend, rows: Mapping[Problem, Sequence[Entry]]) -> Iterator[Finding]:
    for looks_left in range(_SECOND_LOOKS, -1, -1):
        suspects = {}
        for problem in schedule.ascending(rows):
            for finding in _findings(backend, problem, rows[problem]):
                if finding.verdict is Verdict.SLOWER and looks_left:
                    suspects[problem] = [finding.entry]
                else:
                    yield finding
        if not (rows := suspects):
            return
        time.sleep(_REST_S)


class Verification:
    """`rows` are those that the runtime would choose among on this machine."""

    def __init__(
        self, entries: Iterable[Entry], make_backend: Callable[[Settings], Backend]
    ) -> None:
        self._make_backend, self.here = make_backend, make_backend(Settings()).origin
        layers: dict[tuple[object, ...], list[Entry]] = defaultdict(list)
        for entry in entries:
            layers[entry.problem.op, entry.problem.dtype, entry.k, entry.n].append(entry)
        self.rows = [row for layer in layers.values() for row in nearest_machine(layer, self.here)]

    def untuned(self, layers: Mapping[Shape, Sequence[str]]) -> list[UntunedLayer]:
        """Those of a model's layers that have none of the rows."""
        tuned = {_layer(row.problem) for row in self.rows}
        return [UntunedLayer(*each) for each in layers.items() if _layer(each[0]) not in tuned]

    def _objection(self, entry: Entry) -> Finding | None:
        """What is amiss even before the row is run."""
        if not belongs(entry, self.here):
            return Finding(entry, Verdict.STALE, f"it was tuned on {entry.origin.machine}")
        if not _is_known(entry.problem):
            return Finding(entry, Verdict.INVALID, "this lttune cannot run such a problem")
        return None

    def run(self) -> Iterator[Finding]:
        # Each row is timed as it was tuned. Paddle's files do not say how that was.
        most_bytes = max([DEFAULT_WORKSPACE_BYTES, *(row.workspace_bytes for row in self.rows)])
        groups: dict[Settings, dict[Problem, list[Entry]]] = defaultdict(lambda: defaultdict(list))
        for row in self.rows:
            if objection := self._objection(row):
                yield objection
                continue
            tuned_with = row.origin.settings or Settings(most_bytes)
            limit_bytes = min(tuned_with.workspace_limit_bytes, MAX_WORKSPACE_BYTES)
            groups[Settings(limit_bytes, tuned_with.warm)][row.problem].append(row)
        for settings, problems in groups.items():
            yield from _confirmed(self._make_backend(settings), problems)
