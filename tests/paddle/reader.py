"""A strict model of how Paddle's runtime reads and uses its two files."""

import re
from ctypes import c_int64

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


class RawReader:
    """Of ./cublaslt_algo_caches_from_paddle. `algos` maps each key to an algorithm's words."""

    def __init__(self, path, cudart):
        version, *numbers = map(int, path.read_bytes().split())
        assert version == cudart, "Paddle would ignore the file"
        self.algos = {}
        for at in range(0, len(numbers), 9):
            key, *words = numbers[at : at + 9]
            fits = len(words) == 8 and all(0 <= word < 2**64 for word in words)
            assert fits and -(2**63) <= key < 2**63, "Paddle would misread the line"
            self.algos[key] = tuple(words)

    def words_for(self, m, k, n):
        """None where Paddle would turn to its other file, or start a search."""
        m, k, n = map(bucket, (m, k, n))
        seed = 0
        for v in (1, 0, 1, 3, 1, k, n, k, 0, 3, 1, k, m, k, 0, *(10, 1, n, m, n, 0) * 2):
            seed = c_int64(seed ^ (v + 0x9E3779B9 + (seed << 6) + (seed >> 2))).value
        return self.algos.get(seed)
