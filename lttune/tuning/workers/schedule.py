"""Which shapes go to which worker, and in what order."""

import itertools
from collections import defaultdict, deque
from collections.abc import Iterable, Sequence

from lttune.core.dtypes import FP8
from lttune.core.problem import Problem, Shape

# A GEMM of this many operations takes as long to tune again as a tiny one.
_OPERATIONS_PER_UNIT = 5e11
# The runtime uses a row for up to twice its M, and a row serves as far below it about as well.
_RUNG_FACTOR = 2
# A shape between two rungs gains less than a rung, as a nearby row already serves it. Being above
# _RUNG_FACTOR, this also puts it after the rung above it.
_BETWEEN_RUNGS = 4
# A larger M would leave the clock low. So many problems take about as long as the compiler, and
# their lessons are still remembered when the rest of their shapes have their turn.
_OPENING_M, _OPENING_PROBLEMS = 256, 64

Unit = list[Problem]  # A shape's problems. Each starts from the last one's winners.


def cost(problem: Problem) -> float:
    """The expected time to tune, in that of a tiny problem."""
    return 1 + problem.operations / _OPERATIONS_PER_UNIT


def ascending(problems: Iterable[Problem]) -> list[Problem]:
    """Each M starts from the last one's winners.

    And as large GEMMs leave the clock low for a while, no small one comes after them.
    """
    return sorted(set(problems))


def previews(problems: Iterable[Problem]) -> list[Problem]:
    """The first problem of each form for each doubling of M.

    Each doubling brings a few more tiles. They compile while earlier problems are timed.
    """
    firsts: dict[Problem, Problem] = {}
    for problem in problems:
        firsts.setdefault(problem._replace(m=problem.m.bit_length(), k=1, n=1), problem)
    return list(firsts.values())


def _opening(problems: Iterable[Problem]) -> list[Problem]:
    """Those to time while our kernels compile: small ones that have only cuBLASLt's plans."""
    small = (p for p in problems if p.op == "gemm" and p.dtype != FP8 and p.m <= _OPENING_M)
    return list(itertools.islice(small, _OPENING_PROBLEMS))


def _rungs(shapes: Iterable[Shape]) -> set[Shape]:
    """For each layer, few values of M that leave every M a row near it. `shapes` ascend."""
    layers: dict[tuple[int, int, str], list[Shape]] = defaultdict(list)
    for shape in shapes:
        layers[shape.k, shape.n, shape.dtype].append(shape)
    rungs = set()
    for layer in layers.values():
        last_m = 0
        for shape, above in itertools.zip_longest(layer, layer[1:]):
            if above is None or above.m > _RUNG_FACTOR * last_m:
                rungs.add(shape)
                last_m = shape.m
    return rungs


def by_value(problems: Iterable[Problem]) -> list[Problem]:
    """The most gain for the time first, in an order that is safe to cut anywhere.

    A lookup takes the next tuned M above. So no layer may have a row far above an untuned M.
    """
    problems = ascending(problems)
    rungs = _rungs(dict.fromkeys(problem.shape for problem in problems))
    return sorted(problems, key=lambda p: cost(p) * (1 if p.shape in rungs else _BETWEEN_RUNGS))


def _units(problems: Iterable[Problem]) -> list[Unit]:
    units: dict[Shape, Unit] = defaultdict(list)
    for problem in problems:
        units[problem.shape].append(problem)
    return list(units.values())


def _split(units: Iterable[Unit], count: int) -> list[deque[Unit]]:
    """Runs of neighbours, of about equal cost. A unit goes where its middle falls."""
    costed = [(unit, sum(map(cost, unit))) for unit in units]
    total, before = sum(unit_cost for _, unit_cost in costed), 0.0
    runs: list[deque[Unit]] = [deque() for _ in range(count)]
    for unit, unit_cost in costed:
        runs[int(count * (before + unit_cost / 2) / total)].append(unit)
        before += unit_cost
    return runs


def shard(problems: Sequence[Problem], number: int, count: int) -> list[Problem]:
    """Part `number`, from 1, of `count`. It depends on the workload alone, never on a cache."""
    return list(itertools.chain(*_split(_units(problems), count)[number - 1]))


def _steal(runs: Sequence[deque[Unit]], into: deque[Unit]) -> None:
    longest = max(runs, key=lambda run: sum(cost(p) for unit in run for p in unit))
    for _ in _split(longest, 2)[1]:
        into.appendleft(longest.pop())


class Schedule:
    """Each worker gets a run of neighbours. One that is done takes half of the longest run left.

    The first third of the work is shared out before the rest. Its small shapes bring in new
    kernels, and so take an unforeseen time, which the large ones can then even out.

    A lone worker starts with problems that need no compiler. With `in_order`, all workers draw
    from one run, so that the first problems are done first.
    """

    def __init__(self, problems: Sequence[Problem], workers: int, in_order: bool = False) -> None:
        if in_order:
            self._rounds = [[deque(_units(problems))] * workers]
        elif workers == 1:
            opening = _opening(problems)
            rest = itertools.filterfalse(set(opening).__contains__, problems)
            self._rounds = [[deque(_units(opening) + _units(rest))]]
        else:
            first, second, third = _split(_units(problems), 3)
            self._rounds = [_split(first, workers), _split(second + third, workers)]
        self._in_hand: list[Unit] = [[] for _ in range(workers)]

    def take(self, worker: int) -> Problem | None:
        self._in_hand[worker] = self._in_hand[worker] or self._next_unit(worker)
        return self._in_hand[worker].pop(0) if self._in_hand[worker] else None

    def _next_unit(self, worker: int) -> Unit:
        for runs in self._rounds:
            if not runs[worker]:
                _steal(runs, into=runs[worker])
            if runs[worker]:
                return runs[worker].popleft()
        return []

    def give_back(self, worker: int, problem: Problem) -> None:
        """Leave a lost worker's problem, and the rest of its shape, to the others."""
        self._rounds[0][worker].appendleft([problem, *self._in_hand[worker]])
        self._in_hand[worker] = []
