"""Voxels that lie on surfaces, and the rules of a sparse convolution over them."""

import itertools
from dataclasses import dataclass
from functools import cache

import numpy as np


@cache
def surface_points(grid, count):
    """Distinct voxels, [count, 3], on flat patches at any angle, with holes as in a scan."""
    random, found, total = np.random.default_rng(0), [], 0
    while total < count:
        for _ in range(1 + count // 2000):
            axes, radius = np.linalg.qr(random.normal(size=(3, 2)))[0], random.uniform(4, 20)
            on_patch = random.uniform(-radius, radius, (int(6 * radius**2), 2)) @ axes.T
            points = np.rint(random.uniform(0, grid) + on_patch).astype("int64")
            inside = ((points >= 0) & (points < grid)).all(axis=1)
            found.append(np.ravel_multi_index(points[inside].T, grid))
        keys, firsts = np.unique(np.concatenate(found), return_index=True)
        total = len(keys)
    return np.stack(np.unravel_index(np.sort(keys[np.argsort(firsts)[:count]]), grid), axis=1)


@dataclass(frozen=True)
class Layer:
    """A submanifold layer keeps its input's points, whatever its stride and padding."""

    grid: tuple
    kernel: tuple = (3, 3, 3)
    stride: tuple = (1, 1, 1)
    padding: tuple = (0, 0, 0)
    submanifold: bool = False

    def rules(self, points):
        """Return gather, scatter, counts, and the points of the output."""
        kernel = np.array(self.kernel)
        stride, padding = (1, kernel // 2) if self.submanifold else (self.stride, self.padding)
        out_grid = (np.array(self.grid) + 2 * np.array(padding) - kernel) // stride + 1
        own = np.ravel_multi_index(points.T, self.grid)
        gather, keys = [], []
        for offset in itertools.product(*map(range, kernel)):
            at, rest = np.divmod(points + padding - offset, stride)
            rows = np.flatnonzero(((rest == 0) & (at >= 0) & (at < out_grid)).all(axis=1))
            reached = np.ravel_multi_index(at[rows].T, out_grid)
            kept = np.isin(reached, own) if self.submanifold else slice(None)
            gather.append(rows[kept])
            keys.append(reached[kept])
        outputs, scatter = np.unique(np.concatenate(keys), return_inverse=True)
        out_points = np.stack(np.unravel_index(outputs, out_grid), axis=1)
        return np.concatenate(gather), scatter, list(map(len, gather)), out_points
