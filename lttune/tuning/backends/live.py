"""The backend that times plans on a GPU."""

import itertools
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, lru_cache

from lttune.cache.entry import Origin, Settings, Source
from lttune.core.plan import Fit, LtPlan, Plan
from lttune.core.problem import Problem
from lttune.core.space import Space
from lttune.cuda import compiling, driver
from lttune.cuda.checking import workbench
from lttune.cuda.checking.timer import Burst, Recording, Timer
from lttune.cuda.checking.workbench import Workbench
from lttune.cuda.lt.algorithms import Types, to_raw
from lttune.cuda.machine import Machine, machine_of
from lttune.errors import CudaError
from lttune.ops import operation_of
from lttune.ops.operation import Rig, Tunable
from lttune.tuning.backends.backend import Failure, Launches

# The host records so many bursts while the GPU runs the last ones.
_BURSTS_PER_GRAPH = 6


class LiveTrack:
    def __init__(self, space: Space, set_up: Callable[[], Rig], timer: Timer, cold: bool) -> None:
        self.space, self._set_up, self._timer, self._cold = space, set_up, timer, cold
        self.rig = set_up()
        self._recordings: dict[tuple[Plan, Launches], Recording] = {}
        self._random = random.Random(0)

    def _burst(self, plan: Plan, launches: Launches) -> Burst:
        return Burst(self.rig.launcher(plan), launches.timed, launches.untimed)

    def _time_in_order(self, plans: Sequence[Plan], launches: Launches) -> list[float]:
        bursts = [self._burst(plan, launches) for plan in plans]
        recordings = (
            self._timer.record(bursts[at : at + _BURSTS_PER_GRAPH], flush=self._cold and not at)
            for at in range(0, len(bursts), _BURSTS_PER_GRAPH)
        )
        return list(itertools.chain(*self._timer.run(recordings)))

    def _recording(self, plan: Plan, launches: Launches) -> Recording:
        if (plan, launches) not in self._recordings:
            bursts = [self._burst(plan, launches)]
            self._recordings[plan, launches] = self._timer.record(bursts, flush=self._cold)
        return self._recordings[plan, launches]

    def _refusal(self, plan: Plan) -> Failure | None:
        try:
            self.rig.launcher(plan)(0)
        except CudaError as error:
            return Failure(str(error))
        return None

    def screen(self, plans: Sequence[Plan], launches: Launches) -> list[float | Failure]:
        self._recordings.clear()
        self._timer.reset()
        try:
            return list(self._time_in_order(plans, launches))
        except CudaError:
            self._timer.run([])  # A fault on the GPU is no refusal, and is raised again here.
            # A plan can pass its check and still be refused at launch, which spoils the graph.
            refusals = [self._refusal(plan) for plan in plans]
            rest = [plan for plan, refusal in zip(plans, refusals, strict=True) if not refusal]
            times = iter(self._time_in_order(rest, launches))
            return [refusal or next(times) for refusal in refusals]

    def race(self, plans: Sequence[Plan], launches: Launches, rounds: int) -> list[list[float]]:
        times: dict[Plan, list[float]] = {plan: [] for plan in plans}
        for _ in range(rounds):
            # The clock drops as the card heats up, so no plan may always run first or last.
            order = self._random.sample(plans, len(plans))
            results = self._timer.run(self._recording(plan, launches) for plan in order)
            for plan, (time_ms,) in zip(order, results, strict=True):
                times[plan].append(time_ms)
        return [times[plan] for plan in plans]

    def is_right(self, plan: Plan) -> bool:
        return self.rig.is_right(plan)

    def is_shared(self) -> bool:
        return self._timer.saw_another_process()

    def move(self) -> None:
        self._recordings.clear()
        self.rig = self._set_up()
        self.rig.deploy()


class LiveBackend:
    def __init__(
        self, settings: Settings, operations: Callable[[Problem], Tunable] = operation_of
    ) -> None:
        self.gpu, self._settings, self._operations = driver.current_gpu(), settings, operations
        self._machine = machine_of(self.gpu)
        self.origin = Origin(Source.MEASURED, self.gpu.name, self._machine.cublaslt, settings)
        with self.gpu.active():
            self.bench = Workbench(self.gpu)

    @cached_property
    def _timer(self) -> Timer:
        """Made at its first use, so that its kernels compile beside those of the first problem."""
        return Timer(self.bench)

    def prepare(self, problems: Sequence[Problem]) -> None:
        builds = [b for p in problems for b in operation_of(p).search_builds(self.gpu, p)]
        compiling.start(self.gpu, [workbench.BUILD, *builds], is_urgent=True)

    @contextmanager
    def open(self, problem: Problem) -> Iterator[LiveTrack]:
        operation, settings = self._operations(problem), self._settings

        def set_up() -> Rig:
            self.bench.move()
            self._timer.reset()
            return operation.rig(self.bench, problem, settings)

        with self.gpu.active():
            try:
                self._timer.watch()  # The GPU has nothing else to do while the plans are listed.
                space = operation.space(self._machine, problem, settings.workspace_limit_bytes)
                yield LiveTrack(space, set_up, self._timer, cold=not settings.warm)
            except CudaError as error:
                raise CudaError(f"while tuning {problem}: {error}") from error

    def fit(self, problem: Problem, plan: Plan) -> Fit | None:
        return _fit(self._machine, problem, plan)


@lru_cache(maxsize=2**13)  # A layer's rows in one of Paddle's buckets have the same probes.
def _fit(machine: Machine, problem: Problem, plan: Plan) -> Fit | None:
    operation = operation_of(problem)
    fit = operation.fit(machine, operation.tuned_call(problem), plan)
    if fit is None or not isinstance(plan, LtPlan):
        return fit
    raw = to_raw(machine.gpu, plan, Types(problem.dtype, problem.out_dtype))
    return Fit(fit.workspace_bytes, fit.waves, raw)
