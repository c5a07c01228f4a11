"""cuBLASLt's algorithms as plans. The grids come from the library's own capabilities."""

import itertools
from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from typing import cast

from lttune.core.cublaslt_names import CLUSTER_SHAPES, INNER_SHAPES
from lttune.core.plan import LtPlan, Plan
from lttune.cuda.driver import Gpu
from lttune.cuda.kernels import FIRST_ARCH_WITH_CLUSTERS
from lttune.cuda.lt import algorithms
from lttune.cuda.lt.algorithms import INT8, Types
from lttune.cuda.lt.matmul import Fit, Geometry, Matmul
from lttune.kernels.call import Bound, Call
from lttune.kernels.space import Axis, Family, Space

AXIS_NAMES = (
    ("tile", "stages"),
    ("cluster_shape",),
    ("split_k", "reduction"),
    ("swizzle",),
    ("custom_option",),
    ("inner_shape",),
)
HEURISTIC_PICKS = 8
# -1 leaves the count to the library. Odd counts such as 9 and 11 do win on some shapes.
SPLIT_COUNTS = (-1, *range(2, 33), 48, 64)
# Splitting K pays by filling idle SMs or a last wave. Beyond this many waves it only adds work.
MAX_SPLIT_WAVES = 8
# Some algorithms run only with one token, and others only with more.
_PROBE_MS = (640, 1)
# An algorithm with more tiles than this is too large to try every tile.
MANY_TILES = 64
_NO_CLUSTER = next(number for number, name in CLUSTER_SHAPES.items() if name == "1x1x1")


@lru_cache(maxsize=1024)
def _matmul(gpu: Gpu, geometry: Geometry) -> Matmul:
    return Matmul(gpu, geometry)


# A search binds each plan just after checking it.
_fit = lru_cache(maxsize=4096)(Matmul.fit)


def _ignores(gpu: Gpu, types: Types, family: Family, axis: Axis) -> bool:
    """Older algorithms accept any cluster or inner shape, and run the same kernel regardless.

    One that reads the setting refuses some values, or launches another grid for them.
    """
    if axis.names not in (("cluster_shape",), ("inner_shape",)):
        return False
    for m in _PROBE_MS:
        geometry = Geometry(m, 2048, 4736, 2048, 2048, 4736, types=types)
        check = cast(Callable[[Plan], Fit | None], _matmul(gpu, geometry).fit)
        space = Space((), (family,), check)
        if starts := space.starts(family):
            samples = starts[0], starts[-1]
            return all(
                space.fit(axis.applied(s, value)) == space.fit(s)
                for s in samples
                for value in axis.values
            )
    return False


@cache
def families(gpu: Gpu, types: Types = INT8) -> tuple[Family, ...]:
    # No capability lists cluster or inner shapes, so those are the header's values.
    has_clusters = gpu.arch >= FIRST_ARCH_WITH_CLUSTERS
    found = []
    for algo_id in algorithms.algorithm_ids(gpu, types):
        if (can := algorithms.capabilities(gpu, algo_id, types)) is None:
            continue
        splits = itertools.product(SPLIT_COUNTS if can.splits_k else (), can.reductions)
        values = (
            itertools.product(can.tiles, can.stages),
            zip((0, *CLUSTER_SHAPES) if has_clusters else (0,)),
            ((1, 0), *splits),
            zip(range(can.max_swizzle + 1)),
            zip(range(can.max_custom_option + 1)),
            zip((0, *INNER_SHAPES)),
        )
        axes = tuple(Axis(names, tuple(v)) for names, v in zip(AXIS_NAMES, values, strict=True))
        # Some algorithms refuse to choose a cluster shape themselves.
        origins = LtPlan(algo_id), LtPlan(algo_id, cluster_shape=_NO_CLUSTER)
        family = Family(origins if has_clusters else origins[:1], axes)
        if types == INT8 or len(can.tiles) <= MANY_TILES:
            axes = tuple(
                Axis(a.names, a.values[:1]) if _ignores(gpu, types, family, a) else a for a in axes
            )
        found.append(Family(family.origins, axes))
    return tuple(found)


def heuristic(gpu: Gpu, call: Call, workspace_bytes: int, count: int) -> list[LtPlan]:
    if not call.rows_do_not_overlap:
        return []
    return _matmul(gpu, call.geometry).heuristic(workspace_bytes, count)


def fit(gpu: Gpu, call: Call, plan: LtPlan) -> Fit | None:
    return _fit(_matmul(gpu, call.geometry), plan) if call.rows_do_not_overlap else None


def checker(
    gpu: Gpu, call: Call, workspace_bytes: int, picks: Sequence[Plan]
) -> Callable[[Plan], Fit | None]:
    """A space's check. `picks` are admitted even if they seem useless, or are our kernels."""
    matmul = _matmul(gpu, call.geometry)

    def check(plan: Plan) -> Fit | None:
        if not isinstance(plan, LtPlan):
            return Fit() if plan in picks else None
        needs = _fit(matmul, plan)
        if needs is None or needs.workspace_bytes > workspace_bytes:
            return None
        is_useful = plan.split_k <= 1 or needs.waves <= MAX_SPLIT_WAVES
        return needs if is_useful or plan in picks else None

    return check


def bind(gpu: Gpu, call: Call, plan: LtPlan) -> Bound | None:
    needs, algo = fit(gpu, call, plan), algorithms.to_algo(gpu, plan, call.geometry.types)
    if needs is None or algo is None:
        return None
    launch = _matmul(gpu, call.geometry).launcher(algo, needs.workspace_bytes)
    return Bound(launch, needs.workspace_bytes)
