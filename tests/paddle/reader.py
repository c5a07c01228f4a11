"""A strict model of how Paddle's runtime reads and uses its file."""

import re

from lttune.core.plan import LtPlan

ROW = re.compile(rb"(-?\d+,){11}\d+(\.\d+)?(e-?\d+)?\n")


def bucket(size):
    power = 32
    while power < size:
        power *= 2
    return power


class PaddleReader:
    def __init__(self, path):
        self.layers = {}
        for line in path.read_bytes().splitlines(keepends=True):
            assert ROW.fullmatch(line), f"Paddle would loop forever on {line!r}"
            m, k, n, algo_id, swizzle, option, tile, split_k, reduction, stages = map(
                int, line.split(b",")[:10]
            )
            rows = self.layers.setdefault((k, n), [])
            assert not rows or rows[-1][0] < m, "rows must ascend in M, without duplicates"
            rows.append((m, LtPlan(algo_id, swizzle, option, tile, split_k, reduction, stages)))

    def row_for(self, m, k, n):
        rows = self.layers[k, n]
        return next((plan for tuned_m, plan in rows if tuned_m >= m), rows[-1][1])

    def possible_plans(self, m, k, n):
        """Any shape of the bucket may have come first, and fixed its algorithm for this one."""
        top = bucket(m)
        low = 1 if top == 32 else top // 2 + 1
        for (other_k, other_n), rows in self.layers.items():
            if (bucket(other_k), bucket(other_n)) == (bucket(k), bucket(n)):
                for first_m in {
                    low,
                    top,
                    *(tuned_m for tuned_m, _ in rows if low <= tuned_m <= top),
                }:
                    yield self.row_for(first_m, other_k, other_n)
