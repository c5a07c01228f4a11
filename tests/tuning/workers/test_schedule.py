import itertools
import random

import pytest

from lttune.cache.entry import Settings
from lttune.tuning.options import Options
from lttune.tuning.workers import schedule
from lttune.workloads.request import Request

PROBLEMS = schedule.ascending(Options(Settings()).problems(Request(model="llama-3.1-8b").shapes()))


@pytest.mark.parametrize("count", [1, 2, 7, 8, 500])
def test_shards_are_runs_of_whole_shapes_that_add_up_to_the_workload(count):
    shards = [schedule.shard(PROBLEMS, number, count) for number in range(1, count + 1)]
    assert list(itertools.chain(*shards)) == PROBLEMS
    assert sum(len({p.shape for p in part}) for part in shards) == 148
    fair, largest = sum(map(schedule.cost, PROBLEMS)) / count, 2 * max(map(schedule.cost, PROBLEMS))
    assert max(sum(map(schedule.cost, part)) for part in shards) <= fair + largest


@pytest.mark.parametrize("in_order", [False, True])
@pytest.mark.parametrize("seed", range(10))
def test_every_problem_is_done_once_whichever_workers_are_lost(seed, in_order):
    rng, workers, done = random.Random(seed), list(range(6)), []
    plan = schedule.Schedule(PROBLEMS, len(workers), in_order)
    for _ in range(20 * len(PROBLEMS)):
        worker = rng.choice(workers)
        if (problem := plan.take(worker)) and len(workers) > 1 and rng.random() < 0.02:
            plan.give_back(worker, problem)
            workers.remove(worker)
        elif problem:
            done.append(problem)
    assert sorted(done) == sorted(PROBLEMS)


def taken_by_one_worker(problems, in_order=False):
    plan = schedule.Schedule(problems, 1, in_order)
    return list(iter(lambda: plan.take(0), None))


def test_one_worker_starts_with_small_problems_that_need_no_compiler():
    taken = taken_by_one_worker(PROBLEMS)
    assert taken[:64] == [p for p in PROBLEMS if p.op == "gemm"][:64]
    assert taken[64:] == [p for p in PROBLEMS if p not in taken[:64]]
    large = [p for p in PROBLEMS if p.m > 256]
    assert taken_by_one_worker(large) == large
    assert taken_by_one_worker(PROBLEMS, in_order=True) == PROBLEMS


def test_a_shapes_problems_stay_on_one_worker():
    plan, rng, owners = schedule.Schedule(PROBLEMS, 8), random.Random(0), set()
    for worker in rng.choices(range(8), weights=range(1, 9), k=5000):
        if problem := plan.take(worker):
            owners.add((problem.shape, worker))
    assert len(owners) == 148


def test_wherever_a_budget_ends_no_m_is_served_by_a_row_over_twice_its_size():
    tuned = set()
    for problem in schedule.by_value(PROBLEMS):
        tuned.add(problem)
        layer = [p for p in PROBLEMS if p._replace(m=problem.m) == problem]
        for asked in layer:
            above = [p.m for p in layer if p in tuned and p.m >= asked.m]
            assert not above or above[0] <= 2 * asked.m
    assert tuned == set(PROBLEMS)


def test_a_quarter_of_the_time_covers_every_layer_up_to_4096_tokens():
    order = schedule.by_value(PROBLEMS)
    spent = list(itertools.accumulate(map(schedule.cost, order)))
    early = [p for p, so_far in zip(order, spent, strict=True) if so_far <= spent[-1] / 4]
    assert {p for p in PROBLEMS if p.m in [2**power for power in range(13)]} <= set(early)
