"""The plans that could run a problem, as grids of settings."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from lttune.core.plan import Fit, Plan

# One value of one axis of one family.
Feature = tuple[str, tuple[str, ...], tuple[int, ...]]


@dataclass(frozen=True)
class Axis:
    """Settings that change together, and the values that they can take."""

    names: tuple[str, ...]
    values: tuple[tuple[int, ...], ...]

    @classmethod
    def of(cls, name: str, values: Iterable[int]) -> "Axis":
        return cls((name,), tuple((value,) for value in values))

    def applied(self, plan: Plan, value: tuple[int, ...]) -> Plan:
        return plan.changed(dict(zip(self.names, value, strict=True)))


@dataclass(frozen=True)
class Family:
    """One algorithm or kernel. Its first axis picks the machine code, such as the tile.

    Each origin is the family's plainest plan; the first that fits is the one to start from.
    """

    origins: tuple[Plan, ...]
    axes: tuple[Axis, ...]

    @property
    def name(self) -> str:
        return self.origins[0].family

    def features(self, plan: Plan) -> list[Feature]:
        settings, name = plan.settings, self.name
        return [(name, axis.names, tuple([settings[n] for n in axis.names])) for axis in self.axes]


@dataclass
class Space:
    hints: Sequence[Plan]  # The default plan, then other likely winners.
    families: Sequence[Family]
    check: Callable[[Plan], Fit | None]  # None for a plan that cannot run or is not worth trying.
    _fits: dict[Plan, Fit | None] = field(default_factory=dict)

    def fit(self, plan: Plan) -> Fit | None:
        if plan not in self._fits:
            self._fits[plan] = self.check(plan)
        return self._fits[plan]

    def start(self, family: Family, value: tuple[int, ...]) -> Plan | None:
        """The plainest plan that fits, with this value on the first axis."""
        plans = (family.axes[0].applied(origin, value) for origin in family.origins)
        return next(filter(self.fit, plans), None)

    def starts(self, family: Family) -> list[Plan]:
        return [plan for value in family.axes[0].values if (plan := self.start(family, value))]

    def candidates(self) -> Iterator[Plan]:
        """Every plan that fits.

        Most of a grid is refused outright, and asking takes time. So a value that fits none of
        the family's starts is not tried in other combinations.
        """
        for family in self.families:
            starts = self.starts(family)
            axes = family.axes[1:]
            live = [
                [v for v in axis.values if any(self.fit(axis.applied(s, v)) for s in starts)]
                for axis in axes
            ]
            names = [name for axis in axes for name in axis.names]
            for start, values in itertools.product(starts, itertools.product(*live)):
                plan = start.changed(dict(zip(names, itertools.chain(*values), strict=True)))
                if self.fit(plan):
                    yield plan
