"""The tuner against a simulated clock: the only stand-in here is for the GPU's timings."""

import math
import random
from collections import Counter
from contextlib import nullcontext
from functools import partial

import pytest

from lttune.cache.entry import Origin, Settings
from lttune.core.plan import Fit
from lttune.core.problem import Problem
from lttune.core.space import Axis, Family, Space
from lttune.errors import CacheWarning
from lttune.ops.operation import Budget, Goal
from lttune.tuning.search import race
from lttune.tuning.search.experience import Experience, Lesson
from lttune.tuning.search.tuner import Tuner
from lttune.tuning.workers.worker import InlineWorker, Job, Recipe
from tests.tuning.recordings import DEFAULT, FAST, SHAPE

RIVALS = [DEFAULT.changed({"tile": tile}) for tile in range(30, 90)]
# How much longer a burst takes, by the count of bursts before it.
CLOCKS = {
    "steady": lambda burst: 1,
    "heating": lambda burst: 1.002**burst,
    "cooling": lambda burst: 0.998**burst,
    "throttled at once": lambda burst: 1 if burst < 10 else 1.3,
}
on_every_clock = pytest.mark.parametrize("clock", CLOCKS.values(), ids=CLOCKS)


class SimulatedGpu:
    """A backend and its only track. Like the live one, it shuffles each round of a race."""

    origin = Origin()

    def __init__(self, times_ms, clock, noise, seed):
        self._times_ms, self._clock, self._noise = times_ms, clock, noise
        self._random, self._bursts = random.Random(seed), 0
        family = Family((DEFAULT,), (Axis.of("tile", [plan.tile for plan in times_ms]),))
        self.space = Space([DEFAULT], [family], lambda _: Fit())

    def prepare(self, problems):
        pass

    def open(self, problem):
        return nullcontext(self)

    def _time(self, plan):
        self._bursts += 1
        return self._times_ms[plan] * self._clock(self._bursts) * self._random.gauss(1, self._noise)

    def screen(self, plans, launches):
        return [self._time(plan) for plan in plans]

    def race(self, plans, launches, rounds):
        orders = (self._random.sample(plans, len(plans)) for _ in range(rounds))
        laps = [{plan: self._time(plan) for plan in order} for order in orders]
        return [[lap[plan] for lap in laps] for plan in plans]

    def is_right(self, plan):
        return True

    def is_shared(self):
        return False

    def move(self):
        pass


def entries(rivals, clock, noise, runs=20, default_ms=1.0):
    """The outcome of many seeded runs. `rivals` has each plan's time over the default's."""
    times_ms = {plan: ratio * default_ms for plan, ratio in {DEFAULT: 1, **rivals}.items()}
    gpus = (SimulatedGpu(times_ms, clock, noise, seed) for seed in range(runs))
    tuners = (Tuner(gpu, False, Experience()) for gpu in gpus)
    return [tuner.tune(Problem(*SHAPE), [Goal()]).entries[0] for tuner in tuners]


@on_every_clock
def test_the_default_stays_against_many_slightly_slower_plans(clock):
    found = entries(dict.fromkeys(RIVALS, 1.015), clock, noise=0.01)
    assert {(entry.plan, entry.speedup) for entry in found} == {(DEFAULT, 1)}


@on_every_clock
def test_a_faster_plan_wins_with_its_true_speed_up(clock):
    found = entries(dict.fromkeys(RIVALS, 1.1) | {FAST: 0.95}, clock, noise=0.005)
    assert {entry.plan for entry in found} == {FAST}
    assert [entry.speedup for entry in found] == pytest.approx([1 / 0.95] * len(found), rel=0.015)


@pytest.mark.parametrize(
    ("default_ms", "ratio", "winner"),
    [(0.01, 1, DEFAULT), (0.01, 0.997, DEFAULT), (0.01, 0.993, DEFAULT), (0.01, 0.985, FAST),
     (0.2, 0.98, DEFAULT), (0.2, 0.96, FAST)],
)  # fmt: skip
def test_a_certain_gain_must_be_worth_having_and_outlast_the_power_limit(default_ms, ratio, winner):
    assert entries({FAST: ratio}, CLOCKS["steady"], 0, 1, default_ms)[0].plan == winner


def test_a_gain_within_the_noise_does_not_count():
    times = {DEFAULT: [1.0] * 7, FAST: [0.80, 0.88, 0.93, 0.98, 1.03, 1.08, 1.16]}
    assert race.Results(times).winner(race.Field([DEFAULT, FAST], DEFAULT)) == DEFAULT


def test_a_goal_may_ask_for_a_larger_gain():
    gpu = SimulatedGpu({DEFAULT: 1.0, FAST: 0.93}, CLOCKS["steady"], noise=0, seed=0)
    goals = [Goal(min_gain=0.1), Goal(min_gain=0.05)]
    found = Tuner(gpu, False, Experience()).tune(Problem(*SHAPE), goals).entries
    assert [entry.plan for entry in found] == [DEFAULT, FAST]


class PowerLimitedGpu(SimulatedGpu):
    """After 45 ms of unbroken racing, FAST takes `loaded_ms`."""

    def __init__(self, fresh_ms, loaded_ms):
        super().__init__({DEFAULT: 0.1, FAST: fresh_ms}, CLOCKS["steady"], noise=0, seed=0)
        self._loaded_ms = self._times_ms | {FAST: loaded_ms}

    def race(self, plans, launches, rounds):
        round_ms = 0.1 * len(plans) * (launches.timed + launches.untimed)
        laps = [self._loaded_ms if i * round_ms > 45 else self._times_ms for i in range(rounds)]
        return [[lap[plan] for lap in laps] for plan in plans]


@pytest.mark.parametrize(
    ("fresh_ms", "loaded_ms", "winner"),
    [(0.094, 0.102, DEFAULT), (0.1, 0.095, FAST), (0.09, 0.099, DEFAULT)],
)
def test_a_race_under_load_counts_only_times_at_the_power_limit(fresh_ms, loaded_ms, winner):
    tuner = Tuner(PowerLimitedGpu(fresh_ms, loaded_ms), False, Experience())
    (entry,) = tuner.tune(Problem(*SHAPE), [Goal(load_ms=80)]).entries
    assert (entry.plan, entry.time_ms) == (winner, loaded_ms if winner == FAST else 0.1)


def test_distant_seeds_are_not_timed_if_their_tile_was_far_behind():
    gpu = SimulatedGpu({DEFAULT: 1.0} | dict.fromkeys(RIVALS, 20.0), CLOCKS["steady"], 0, seed=0)
    experience, problem = Experience(), Problem(*SHAPE)
    losses = {gpu.space.families[0].features(plan)[0]: math.log(20) for plan in RIVALS}
    experience.learn(Lesson(problem, [RIVALS[:1]], losses))
    tuned = Tuner(gpu, False, experience).tune(problem, [Goal()], known=RIVALS)
    assert set(tuned.results) == {DEFAULT, *RIVALS[:12]}


@pytest.mark.parametrize(("launches", "timed"), [(5, 12), (20.5, 20), (100, 32)])
def test_distant_seeds_are_timed_only_as_far_as_the_budget_goes(launches, timed):
    gpu = SimulatedGpu({DEFAULT: 100.0} | dict.fromkeys(RIVALS, 101.0), CLOCKS["steady"], 0, 0)
    gpu.space.families = []
    goal = Goal(budget=Budget(launches=launches, new_ground=1))
    tuned = Tuner(gpu, False, Experience()).tune(Problem(*SHAPE), [goal], known=RIVALS)
    assert set(tuned.results) == {DEFAULT, *RIVALS[:timed]}


def test_noise_is_a_relative_deviation_that_ignores_an_outlier():
    assert race.noise([9.8, 9.9, 10, 10.1, 500]) == pytest.approx(0.014826)


def test_a_race_that_another_process_disturbed_is_run_again():
    def busy_at_first(burst):
        return 3 if burst < 14 and burst % 3 == 0 else 1

    gpu = SimulatedGpu({DEFAULT: 1.0, FAST: 0.9}, busy_at_first, noise=0, seed=0)
    worker = InlineWorker(Recipe(lambda: gpu))
    worker.start()
    outcome = worker.tune(Job(Problem(*SHAPE), [Goal()]))
    assert [(e.plan, e.time_ms, e.default_time_ms) for e in outcome.entries] == [(FAST, 0.9, 1)]
    assert outcome.warnings[0].endswith("It was measured again, and they settled")


def test_a_disturbed_confirmation_counts_too():
    def busy_later(burst):
        return 3 if burst > 20 and burst % 5 == 0 else 1

    gpu = SimulatedGpu({DEFAULT: 1.0, FAST: 0.9}, busy_later, noise=0, seed=0)
    assert Tuner(gpu, False, Experience()).tune(Problem(*SHAPE), [Goal()]).is_disturbed


def test_another_process_is_noticed_even_if_every_burst_fits_between_its_turns():
    gpu = SimulatedGpu({DEFAULT: 1.0, FAST: 0.9}, CLOCKS["steady"], noise=0, seed=0)
    tune = partial(Tuner(gpu, False, Experience()).tune, Problem(*SHAPE), [Goal()])
    assert not tune().is_disturbed
    gpu.is_shared = lambda: True
    assert tune().is_disturbed


def test_the_power_limit_alone_is_no_disturbance():
    assert not race.Results({DEFAULT: [1.0, 1.0, 1.2, 1.5, 1.5, 1.5, 1.4]}).is_disturbed


@pytest.mark.parametrize(
    ("default_ms", "share", "rounds", "left"),
    [(1, 0.995, 3, [DEFAULT]), (1, 0.995, 1, [FAST, DEFAULT]), (1, 0.987, 3, [FAST, DEFAULT]),
     (0.01, 0.995, 3, [FAST, DEFAULT]), (1, 0.97, 1, [FAST, DEFAULT]), (1, 0.97, 3, [FAST]),
     (1, 1.06, 1, [DEFAULT])],
)  # fmt: skip
def test_who_may_yet_win(default_ms, share, rounds, left):
    heat = race.Results({DEFAULT: [default_ms] * rounds, FAST: [share * default_ms] * rounds})
    assert heat.contenders(race.Field([FAST, DEFAULT], DEFAULT)) == left
    assert heat.contenders(race.Field([FAST], DEFAULT)) == [FAST]


def test_a_plan_that_dropped_out_never_ranks_above_one_that_stayed():
    results = race.Results({FAST: [0.9], DEFAULT: [1.0, 1.0, 1.0]})
    assert results.ranked([FAST, DEFAULT]) == [DEFAULT, FAST]


class CountingGpu(SimulatedGpu):
    def __init__(self, times_ms, origin=SimulatedGpu.origin, wrong=()):
        super().__init__(times_ms, CLOCKS["steady"], noise=0, seed=0)
        self.origin, self._wrong, self.rounds = origin, wrong, Counter()

    def race(self, plans, launches, rounds):
        self.rounds.update(dict.fromkeys(plans, rounds))
        return super().race(plans, launches, rounds)

    def is_right(self, plan):
        return plan not in self._wrong

    def tuned(self, problem=None, exhaustive=False):
        return Tuner(self, exhaustive, Experience()).tune(problem or Problem(*SHAPE), [Goal()])


def test_slow_plans_drop_out_and_the_winner_runs_a_final_and_three_places_against_the_default():
    near, behind, slow = RIVALS[:3]
    shares = {DEFAULT: 1.0, FAST: 0.9, near: 0.905, behind: 0.925, slow: 0.99}
    gpu, thorough = (CountingGpu({p: share / 100 for p, share in shares.items()}) for _ in "12")
    assert gpu.tuned().entries[0].plan == thorough.tuned(exhaustive=True).entries[0].plan == FAST
    assert gpu.rounds == {FAST: 3 + 7 + 9, near: 3 + 7, behind: 3, slow: 1, DEFAULT: 1 + 7 + 9}
    assert thorough.rounds == {FAST: 19, near: 10, behind: 10, slow: 3, DEFAULT: 19}


def test_nothing_races_the_default_if_screening_finds_no_lead():
    gpu = CountingGpu({DEFAULT: 1.0, FAST: 0.99})
    assert gpu.tuned().entries[0].plan == DEFAULT
    assert set(gpu.rounds) == {DEFAULT}


class MovingGpu(CountingGpu):
    """FAST's share of the default's time is the next of `shares` in each place."""

    def __init__(self, shares):
        self._shares = iter(shares)
        super().__init__({DEFAULT: 0.01, FAST: 0.01 * next(self._shares)})

    def move(self):
        self._times_ms[FAST] = 0.01 * next(self._shares)


@pytest.mark.parametrize(
    ("shares", "stored"),
    [((0.96, 0.94, 0.98, 0.96), 0.96), ((0.9, 0.9, 0.9, 1.05), 1), ((0.9, 1.02), 1),
     ((0.98, 0.995, 0.995, 1), 1), ((0.7, 0.72), 0.71), ((0.7, 0.9, 0.9, 1.01), 1)],
)  # fmt: skip
def test_a_lead_must_hold_on_other_buffers_and_the_row_has_its_mean(shares, stored):
    (entry,) = MovingGpu(shares).tuned().entries
    assert entry.plan == (FAST if stored < 1 else DEFAULT)
    assert entry.speedup == pytest.approx(1 / stored, rel=1e-3)


@pytest.mark.parametrize(
    ("m", "loaded_ms", "winner"), [(4096, 0.098, DEFAULT), (4096, 0.096, FAST), (64, 0.107, FAST)]
)
def test_a_third_of_a_lead_must_outlast_the_load_if_the_gemm_draws_much_power(m, loaded_ms, winner):
    tuner = Tuner(PowerLimitedGpu(0.09, loaded_ms), False, Experience())
    assert tuner.tune(Problem(m, 512, 256), [Goal()]).entries[0].plan == winner


@pytest.mark.parametrize(
    ("m", "share", "winner"), [(6144, 0.89, DEFAULT), (6144, 0.85, FAST), (12288, 0.89, FAST)]
)
def test_after_a_lead_was_lost_a_nearby_large_m_needs_a_larger_one(m, share, winner):
    experience = Experience()
    lost = Tuner(PowerLimitedGpu(0.09, 0.1), False, experience).tune(
        Problem(4096, 64, 64), [Goal()]
    )
    experience.learn(lost.lesson)
    tuner = Tuner(CountingGpu({DEFAULT: 1.0, FAST: share}), False, experience)
    assert tuner.tune(Problem(m, 64, 64), [Goal()]).entries[0].plan == winner


def test_a_wrong_plan_that_outran_all_others_leaves_the_win_to_the_next():
    gpu = CountingGpu({DEFAULT: 1.0, FAST: 0.9, RIVALS[0]: 0.1}, wrong=RIVALS[:1])
    with pytest.warns(CacheWarning, match="gave a wrong result"):
        assert gpu.tuned().entries[0].plan == FAST


@pytest.mark.parametrize(
    ("gpu", "warm", "gb_s", "stops"),
    [("NVIDIA H100 80GB HBM3", False, 3010, True), ("NVIDIA H100 80GB HBM3", False, 2900, False),
     ("NVIDIA H100 80GB HBM3", True, 3010, False), ("NVIDIA H200", False, 3010, False),
     ("NVIDIA H200", False, 4801, True), ("an unknown GPU", False, 10**6, False)],
)  # fmt: skip
def test_the_search_stops_where_the_default_is_at_the_floor(gpu, warm, gb_s, stops):
    default_ms = (8192 + 8192 * 8192 + 4 * 8192) / gb_s / 1e6
    times_ms = {DEFAULT: default_ms} | dict.fromkeys(RIVALS, 1.1 * default_ms)
    simulated = CountingGpu(times_ms, Origin(gpu=gpu, settings=Settings(warm=warm)))
    tuned = simulated.tuned(Problem(1, 8192, 8192))
    assert (list(tuned.results) == [DEFAULT]) == stops
    assert tuned.entries[0].plan == DEFAULT
