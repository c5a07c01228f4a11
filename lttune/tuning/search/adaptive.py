"""Choosing which plans to screen: a few hundred of thousands, or all of them."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache
from typing import NamedTuple

from lttune.core.plan import Plan
from lttune.core.space import Feature, Space
from lttune.ops.operation import Goal
from lttune.tuning.backends.backend import Launches
from lttune.tuning.search.screening import Screening

# Seeds past the nearest are timed as far as the budget goes, unless their tile should lose much.
_NEAR_SEEDS, _MAX_SEEDS = 12, 32
_BATCH, _LEAST_BATCH = 20, 6
# Losses are logs of a time over the winner's. One that nobody has measured is taken to be small,
# and a plan is not screened if it is expected to lose more than the limit.
_UNKNOWN_LOSS, _LOSS_LIMIT = 0.08, 0.6
# An axis lists its plainest values first. They can win on one shape after losing on the last, or
# only without a setting that the parent carries. So they are also tried on each parent's bare
# tile, and never expected to lose more than this.
_PLAIN_VALUES, _PLAIN_LOSS = 6, 0.02
# The share of its parent's loss that a neighbour is expected to inherit.
_INHERITED = 0.5
# How many different tiles are searched around at once.
_PARENTS = 5

_EXHAUSTIVE_BATCH = 128
# After a single cold launch, a plan within this factor of the best gets a proper look.
_SECOND_LOOK_FACTOR, _SECOND_LOOKS = 1.5, 400


class _Move(NamedTuple):
    """A value to set on a plan or, without one, to start a family from.

    It becomes a plan only when its turn comes, as most never get one.
    """

    feature: Feature
    parent: Plan | None = None
    log_parent_ms: float = 0
    most_loss: float = math.inf


def _batches(plans: Iterable[Plan], size: int) -> Iterator[list[Plan]]:
    source = iter(plans)
    while batch := list(itertools.islice(source, size)):
        yield batch


def search_all(space: Space, screening: Screening, goals: Sequence[Callable[[Plan], bool]]) -> None:
    screening.time(space.hints)
    for batch in _batches((p for p in space.candidates() if p not in screening), _EXHAUSTIVE_BATCH):
        screening.time(batch, Launches())
    for admits in goals:
        close = list(itertools.islice(screening.ranked(admits), _SECOND_LOOKS))
        limit_ms = _SECOND_LOOK_FACTOR * screening.times[close[0]] if close else 0
        for batch in _batches([p for p in close if screening.times[p] <= limit_ms], _BATCH):
            screening.time(batch)


class AdaptiveSearch:
    """Best-first search over plans that differ from a fast one along a single axis.

    Few plans are near the best, and they resemble each other and the winners of nearby shapes.
    So a candidate is judged beforehand by how the value that it changes has done so far.
    """

    def __init__(
        self,
        space: Space,
        screening: Screening,
        earlier_losses: Mapping[Feature, float],
        novelty: float,
    ) -> None:
        self._space, self._screening = space, screening
        self._earlier_losses, self._novelty = earlier_losses, novelty
        self._families = {family.name: family for family in space.families}
        self._fastest_ms: dict[Feature, float] = {}
        self._features: dict[Plan, list[Feature]] = {}

    def losses(self) -> dict[Feature, float]:
        return {f: math.log(ms / self._screening.best_ms) for f, ms in self._fastest_ms.items()}

    def _time(self, plans: Sequence[Plan]) -> None:
        self._screening.time(plans)
        for plan in (self._screening.default, *plans):
            if plan in self._screening.times and (family := self._families.get(plan.family)):
                self._features[plan] = family.features(plan)
                for feature in self._features[plan]:
                    time_ms = self._screening.times[plan]
                    self._fastest_ms[feature] = min(time_ms, self._fastest_ms.get(feature, time_ms))

    def _expected_loss(self, feature: Feature) -> float:
        earlier = self._earlier_losses.get(feature)
        if feature not in self._fastest_ms:
            return _UNKNOWN_LOSS if earlier is None else earlier
        here = math.log(self._fastest_ms[feature] / self._screening.best_ms)
        return here if earlier is None else min(here, (here + earlier) / 2)

    def _has_hopeless_tile(self, plan: Plan) -> bool:
        family = self._families.get(plan.family)
        return family is not None and self._expected_loss(family.features(plan)[0]) >= _LOSS_LIMIT

    def _parents(self, admits: Callable[[Plan], bool]) -> Iterable[Plan]:
        """The fastest plan of each of the fastest tiles."""
        fastest: dict[Feature, Plan] = {}
        for plan in self._screening.ranked(self._features.__contains__):
            if (tile := self._features[plan][0]) not in fastest and admits(plan):
                fastest[tile] = plan
                if len(fastest) == _PARENTS:
                    break
        return fastest.values()

    def _ranked(self, moves: Sequence[_Move], lead_ms: float) -> tuple[list[_Move], int]:
        """The moves, the most promising last, and how many of the first are expected to lose much.

        Losses are against the goal's best plan, which may trail the best of all.
        """
        handicap, lead = math.log(lead_ms / self._screening.best_ms), math.log(lead_ms)
        own_loss = cache(lambda feature: max(0, self._expected_loss(feature) - handicap))
        losses = [
            (0 if parent is None else _INHERITED * (log_parent_ms - lead))
            + (own if (own := own_loss(feature)) < most else most)
            for feature, parent, log_parent_ms, most in moves
        ]
        order = sorted(range(len(moves)), key=losses.__getitem__, reverse=True)
        return list(map(moves.__getitem__, order)), sum(loss >= _LOSS_LIMIT for loss in losses)

    def _moves_from(self, parent: Plan) -> Iterator[_Move]:
        family, log_ms = self._families[parent.family], math.log(self._screening.times[parent])
        settings = parent.settings
        for axis in family.axes:
            yield from (_Move((family.name, axis.names, v), parent, log_ms) for v in axis.values)
        for other in self._families.values():
            # Another algorithm with the same settings may do still better.
            if other is not family and other.origins[0].settings.keys() == settings.keys():
                feature = other.name, tuple(settings), tuple(settings.values())
                yield _Move(feature, other.origins[0], log_ms, _PLAIN_LOSS)
        if plain := self._space.start(family, self._features[parent][0][2]):
            for axis in family.axes[1:]:
                for value in axis.values[:_PLAIN_VALUES]:
                    yield _Move((family.name, axis.names, value), plain, log_ms, _PLAIN_LOSS)

    def _made(self, move: _Move) -> Plan | None:
        family, names, value = move.feature
        if move.parent is None:
            return self._space.start(self._families[family], value)
        return move.parent.changed(dict(zip(names, value, strict=True)))

    def run(
        self,
        seeds: Iterable[Plan],
        goal: Goal,
        admits: Callable[[Plan], bool],
        effort: float,
    ) -> None:
        """Screen the seeds, then search until `effort` times the goal's budget is spent.

        Only plans that pass its quick `can_express` are screened, and only those that pass
        `admits` are searched around.
        """
        space, screening = self._space, self._screening
        started_ms = screening.spent_ms

        def is_open(plan: Plan) -> bool:
            return plan not in screening and goal.can_express(plan) and space.fit(plan) is not None

        def left_ms() -> float:
            total_ms = goal.budget.total_ms(screening.best_ms, self._novelty)
            return effort * total_ms - (screening.spent_ms - started_ms)

        def affordable() -> int:
            return max(0, int(left_ms() / screening.cost_ms(screening.best_ms)))

        carried = list(itertools.islice(filter(is_open, seeds), _MAX_SEEDS))
        in_turns = itertools.zip_longest(carried[:_NEAR_SEEDS], filter(is_open, space.hints))
        near = list(dict.fromkeys(filter(None, itertools.chain(*in_turns))))
        distant = itertools.filterfalse(self._has_hopeless_tile, carried[_NEAR_SEEDS:])
        first = list(dict.fromkeys([*near, *distant]))
        self._time(first[: max(affordable(), int(min(len(near), goal.budget.least_plans)))])

        moves = [
            _Move((family.name, family.axes[0].names, value))
            for family in space.families
            for value in family.axes[0].values
        ]
        expanded: set[Plan] = set()
        while affordable() >= _LEAST_BATCH:
            parents = list(self._parents(admits))
            for parent in [parent for parent in parents if parent not in expanded]:
                expanded.add(parent)
                moves += self._moves_from(parent)
            lead_ms = screening.times[parents[0]] if parents else screening.best_ms
            moves, hopeless = self._ranked(moves, lead_ms)
            batch: dict[Plan, None] = {}
            size = min(_BATCH, affordable())
            while len(moves) > hopeless and len(batch) < size:
                if (plan := self._made(moves.pop())) and is_open(plan):
                    batch[plan] = None
            if not batch:
                return
            self._time(list(batch))
