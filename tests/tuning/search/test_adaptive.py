"""The search, on made-up spaces in which no id is that of a real winner."""

import itertools
import math
import random
from collections import Counter
from pathlib import Path

import pytest

import lttune
from lttune.core.plan import LtPlan
from lttune.errors import CacheWarning, TuningError
from lttune.tuning.backends.trials import PLAN_COLUMNS, WRONG_OUTPUT
from tests.tuning.recordings import DEFAULT, FAST, FASTEST, SHAPE, read_rows, trial, write_trials

RECORDING, SCREENED = Path("recording.csv"), Path("screened.csv")
AXES = {
    "algo_id": (7, 8, 9),
    "tile": range(11, 23),
    "stages": (0, 14, 15, 21),
    "cluster_shape": (0, 3, 4, 5, 6, 8),
    "split_k": (1, 2, 3, 5, 9),
}


def landscape(seed):
    """Times for 4,320 plans. Each setting that differs from a hidden winner's costs something."""
    rng = random.Random(seed)
    losses = {
        name: {value: rng.uniform(0.05, 0.4) for value in values} | {rng.choice(values): 0}
        for name, values in AXES.items()
    }
    times = {}
    for values in itertools.product(*AXES.values()):
        settings = dict(zip(AXES, values, strict=True))
        loss = sum(losses[name][value] for name, value in settings.items())
        plan = LtPlan(**settings, reduction=2 * (settings["split_k"] > 1))
        times[plan] = round(20 * math.exp(loss + rng.uniform(0, 0.02)), 3)
    return times


def search(times, **options):
    """The winner, and how many plans were timed."""
    write_trials(RECORDING, [trial(plan, us) for plan, us in times.items()])
    cache = lttune.tune([SHAPE], replay=RECORDING, trials=SCREENED, **options)
    timed = {tuple(row[column] for column in PLAN_COLUMNS) for row in read_rows(SCREENED)}
    return cache.lookup(*SHAPE).plan, len(timed)


@pytest.mark.parametrize("seed", range(8))
def test_a_hidden_winner_is_found_in_a_small_share_of_the_space(seed):
    times = landscape(seed)
    winner, timed = search(times)
    assert winner == min(times, key=times.get)
    assert timed < 0.1 * len(times)


def test_an_exhaustive_search_times_everything_and_finds_a_needle():
    times = landscape(0)
    needle = max(times, key=times.get)
    assert search(times | {needle: 1}, exhaustive=True) == (needle, len(times))


def tune_with(failures):
    rows = [trial(DEFAULT, 10), trial(FAST, 8), trial(FASTEST, 6)]
    rows += [trial(plan, "", failure=reason) for plan, reason in failures.items()]
    write_trials(RECORDING, rows)
    return lttune.tune([SHAPE], path="cache.csv", replay=RECORDING, trials=SCREENED)


@pytest.mark.parametrize(
    ("wrong", "winner"),
    [([FASTEST], FAST), ([FASTEST, FAST], DEFAULT), ([DEFAULT], FASTEST)],
)
def test_a_plan_with_a_wrong_output_is_never_stored(wrong, winner):
    with pytest.warns(CacheWarning, match="gave a wrong result"):
        tune_with(dict.fromkeys(wrong, WRONG_OUTPUT))
    assert [entry.plan for entry in lttune.load("cache.csv")] == [winner, winner]
    with pytest.warns(CacheWarning, match="gave a wrong result"):
        assert lttune.tune([SHAPE], replay=SCREENED).lookup(*SHAPE).plan == winner


def test_nothing_is_stored_if_every_plan_is_wrong():
    with pytest.warns(CacheWarning), pytest.raises(TuningError, match="no plan gives the right"):
        tune_with(dict.fromkeys([DEFAULT, FAST, FASTEST], WRONG_OUTPUT))
    assert not Path("cache.csv").exists() or not read_rows(Path("cache.csv"))


def test_a_plan_that_fails_to_launch_is_passed_over_and_keeps_its_reason():
    assert tune_with({FASTEST: "refused"}).lookup(*SHAPE).plan == FAST
    assert {(r["tile"], r["failure"]) for r in read_rows(SCREENED) if r["failure"]} == {
        (str(FASTEST.tile), "refused")
    }


def test_a_fine_grid_of_m_costs_little_more_than_its_doublings_and_keeps_the_winner():
    times = {plan: 30 * us for plan, us in landscape(0).items() if plan.algo_id == 7}
    ms = 1024, 1152, 1280, 2560
    rows = [trial(plan, us, (m, 512, 256)) for m in ms for plan, us in times.items()]
    cache = lttune.tune(
        [(m, 512, 256) for m in ms], replay=write_trials(RECORDING, rows), trials=SCREENED
    )
    assert {cache.lookup(m, 512, 256).plan for m in ms} == {min(times, key=times.get)}
    timed = Counter(int(row["M"]) for row in read_rows(SCREENED) if row["stage"] == "screen")
    assert timed[1152] + timed[1280] < timed[2560]
