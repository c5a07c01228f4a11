"""What the tuner and the runtime may ask of an operation. They know no more than this."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol, TypeVar

from lttune.cache.entry import Entry, Role, Settings
from lttune.core.plan import Fit, Plan
from lttune.core.problem import Problem, Shape
from lttune.core.space import Space
from lttune.cuda.checking.workbench import Workbench
from lttune.cuda.driver import Gpu
from lttune.cuda.machine import Machine
from lttune.cuda.nvrtc import Build
from lttune.kernels.binding import Bound

# At the power limit, how long the card has been under load moves one plan against another by this
# much. So a smaller lead in one race may be a loss in a model.
POWER_SWAY = 0.03

_Call = TypeVar("_Call")
_TakenCall = TypeVar("_TakenCall", contravariant=True)


class Budget(NamedTuple):
    """A search may spend this long, or the time of so many launches of the winner if more."""

    ms: float = 32.0
    launches: int = 200
    # Without the winners of a nearby shape to start from, it may spend so many times that.
    new_ground: float = 1.75
    # However near a tuned M is, one more row of tiles can change the winner of a short launch.
    least_ms: float = 13.0
    # The longest launches have so many waves that the winners of smaller M carry over.
    most_ms: float = math.inf
    # So many of the hints and the nearest winners are timed, whatever they cost.
    least_plans: float = math.inf

    def total_ms(self, launch_ms: float, novelty: float) -> float:
        """`novelty` is the share of a problem that earlier searches leave open, from 0 to 1."""
        whole_ms = min(self.most_ms, max(self.ms, self.launches * launch_ms))
        return max(self.least_ms, novelty * whole_ms)


_USUAL_BUDGET = Budget()


def _always(_: object) -> bool:
    return True


@dataclass(frozen=True)
class Goal:
    """A winner to find, and the terms that it must meet. It is pickled, so it holds no lambda."""

    role: Role = Role.BEST
    can_express: Callable[[Plan], bool] = _always
    # Other problems that the winner must fit, within this much workspace.
    probes: Callable[[], Sequence[Problem]] = tuple
    probe_workspace_bytes: int = 0
    checked_for: str = ""  # What the probes cover, for the cache.
    is_met_by: Callable[[str], bool] = _always  # Given an earlier row's `checked_for`.
    budget: Budget = _USUAL_BUDGET
    # The share of the default's time that a winner must save, beyond what any race asks.
    min_gain: float = 0.0
    # A race keeps the GPU busy for this long and counts its last rounds, run at the power limit.
    load_ms: float = 0.0


class Rig(Protocol):
    """A problem set up on the GPU with random data."""

    def launcher(self, plan: Plan) -> Callable[[int], None]:
        """Return a function that enqueues one launch. Its argument rotates the weights."""

    def is_right(self, plan: Plan) -> bool:
        """Run the plan on a poisoned output, and check all of it."""

    def deploy(self) -> None:
        """From now on, launch with all that comes before in a model. No check may follow."""
        return


class Tunable(Protocol):
    """What a backend needs in order to time a problem."""

    def space(self, machine: Machine, problem: Problem, workspace_bytes: int) -> Space: ...

    def rig(self, bench: Workbench, problem: Problem, settings: Settings) -> Rig: ...


class Runnable(Protocol[_TakenCall]):
    """What the runtime needs in order to launch a call. Each operation has its own kind of call."""

    # Whether a row of another output dtype or variant cannot serve.
    needs_exact_row: bool = False

    def problems(self, call: _TakenCall) -> Sequence[Problem]:
        """Those whose rows can serve the call, its own first."""

    def default(self, machine: Machine, call: _TakenCall) -> Plan | None:
        """The plan that runs when none was tuned."""

    def fit(self, machine: Machine, call: _TakenCall, plan: Plan) -> Fit | None:
        """What a plan takes on the call, or None if it cannot run it."""

    def estimate(self, machine: Machine, problem: Problem, plan: Plan) -> float | None:
        """A rough time, if there is a rule for one. It compares only plans of one family."""
        return None

    def doubt(self, machine: Machine, call: _TakenCall, row: Entry) -> str | None:
        """Why the default should beat a row that fits, if the row never raced against it."""
        return None

    def stand_ins(self, machine: Machine, call: _TakenCall) -> Sequence[Plan]:
        """Plans with the same bits as any other, the fastest first. The last fits every M."""
        return ()

    def builds(self, call: _TakenCall, plan: Plan) -> Sequence[Build]:
        """What binding the plan would compile, if the operation has stand-ins."""
        return ()

    def bind(self, machine: Machine, call: _TakenCall, plan: Plan) -> Bound:
        """Make a plan that fits the call ready to launch."""


class Operation(Tunable, Runnable[_Call], Protocol[_Call]):
    """An operation that a workload's shapes can ask for."""

    name: str
    dtypes: tuple[str, ...]
    # Checks a caller's Arguments, and then the options that only this operation has.
    call: Callable[..., _Call]

    def tuned_call(self, problem: Problem) -> _Call:
        """The call that the tuner times."""

    def problem(self, shape: Shape, out_dtype: str, variant: str) -> Problem | None:
        """The problem for a shape of its dtypes, if any. Options that do not apply are ignored."""

    def goals(self, problems: Sequence[Problem]) -> Mapping[Problem, Sequence[Goal]]:
        """The winners to find for each of the problems that will share a cache, the best first."""

    def search_builds(self, gpu: Gpu, problem: Problem) -> Sequence[Build]:
        """What a search would compile, if a sweep should do that ahead of it."""
        return ()

    def axis_names(self, plan: Plan) -> Sequence[tuple[str, ...]]:
        """The settings on each axis of a plan's family, if known. Needs no GPU."""

    def has_plan(self, dtype: str, plan: Plan) -> bool:
        """A cache of another release may name a kernel or a tile that is gone. Needs no GPU."""
