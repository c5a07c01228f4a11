"""The real schedule on a simulated clock, against dealing equal counts of shapes. Needs no GPU.

python -m benchmarks.tuner.scheduling [CACHE]

A problem takes as long as it did in the one-GPU sweep that wrote CACHE: the time since the row
before it. Efficiency is the sum of those times over the workers' count and the time to the end.
"""

import heapq
import itertools
import statistics
import sys
from datetime import datetime

import lttune
from lttune.core.resources import cache_path
from lttune.tuning.workers import schedule


def recorded_seconds(path):
    rows = sorted((e.tuned_at, e.problem) for e in lttune.load(path) if e.role == "best")
    seconds = {
        problem: (datetime.fromisoformat(end) - datetime.fromisoformat(start)).total_seconds()
        for (start, _), (end, problem) in itertools.pairwise(rows)
    }
    # The first has no row before it.
    return seconds | {rows[0][1]: statistics.median(seconds.values())}


def scheduled_s(seconds, workers):
    plan = schedule.Schedule(schedule.ascending(seconds), workers)
    free, end = [(0.0, worker) for worker in range(workers)], 0
    while free:
        end, worker = heapq.heappop(free)
        if problem := plan.take(worker):
            heapq.heappush(free, (end + seconds[problem], worker))
    return end


def dealt_s(seconds, workers):
    loads, problems = [0] * workers, schedule.ascending(seconds)
    for place, problem in enumerate(problems):
        loads[place * workers // len(problems)] += seconds[problem]
    return max(loads)


def main():
    seconds = recorded_seconds(cache_path(sys.argv[1] if sys.argv[1:] else "h200-llama-3.1-8b"))
    total = sum(seconds.values())
    print(f"{len({problem.shape for problem in seconds})} shapes, {total:.1f} s on one GPU")
    for workers in (2, 4, 8, 16):
        ours, dealt = scheduled_s(seconds, workers), dealt_s(seconds, workers)
        print(
            f"{workers:2} workers: {ours:5.1f} s, {total / workers / ours:.1%} efficient; "
            f"equal counts {dealt:5.1f} s, {total / workers / dealt:.1%}"
        )


if __name__ == "__main__":
    main()
