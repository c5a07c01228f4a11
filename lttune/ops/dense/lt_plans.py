"""cuBLASLt's algorithms as plans. The grids come from the library's own capabilities."""

import itertools
from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from typing import cast

from lttune.core.call import Call
from lttune.core.cublaslt_names import CLUSTER_SHAPES, INNER_SHAPES
from lttune.core.plan import Fit, LtPlan, Plan
from lttune.core.problem import Problem
from lttune.core.space import Axis, Family, Space
from lttune.cuda.functions import FIRST_ARCH_WITH_CLUSTERS
from lttune.cuda.lt import algorithms
from lttune.cuda.lt.algorithms import INT8, Types
from lttune.cuda.lt.matmul import Matmul
from lttune.cuda.machine import Machine
from lttune.kernels.binding import Bound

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


@lru_cache(maxsize=4096)
def _fit(matmul: Matmul, plan: LtPlan) -> Fit | None:
    """A search binds each plan just after checking it."""
    return matmul.fit(plan)


def _ignores(machine: Machine, types: Types, family: Family, axis: Axis) -> bool:
    """Older algorithms accept any cluster or inner shape, and run the same kernel regardless.

    One that reads the setting refuses some values, or launches another grid for them.
    """
    if axis.names not in (("cluster_shape",), ("inner_shape",)):
        return False
    for m in _PROBE_MS:
        call = Call.dense(Problem(m, 2048, 4736, "gemm", *types))
        check = cast(Callable[[Plan], Fit | None], machine.matmul(call).fit)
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
def families(machine: Machine, types: Types = INT8) -> tuple[Family, ...]:
    gpu = machine.gpu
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
                Axis(a.names, a.values[:1]) if _ignores(machine, types, family, a) else a
                for a in axes
            )
        found.append(Family(family.origins, axes))
    return tuple(found)


def _takes(call: Call) -> bool:
    """On int8 rows that start within a word, its check passes algorithms that then fail."""
    starts = call.input_alignment_bytes | call.x_stride | call.w_stride
    return call.rows_do_not_overlap and not (call.dtype == "int8" and starts % 4)


def heuristic(machine: Machine, call: Call, workspace_bytes: int, count: int) -> list[LtPlan]:
    if not _takes(call):
        return []
    return machine.matmul(call).heuristic(workspace_bytes, count)


def fit(machine: Machine, call: Call, plan: LtPlan) -> Fit | None:
    return _fit(machine.matmul(call), plan) if _takes(call) else None


def checker(
    machine: Machine, call: Call, workspace_bytes: int, picks: Sequence[Plan]
) -> Callable[[Plan], Fit | None]:
    """A space's check. `picks` are admitted even if they seem useless, or are our kernels."""
    matmul = machine.matmul(call)

    def check(plan: Plan) -> Fit | None:
        if not isinstance(plan, LtPlan):
            return Fit() if plan in picks else None
        needs = _fit(matmul, plan)
        if needs is None or needs.workspace_bytes > workspace_bytes:
            return None
        could_win = plan.split_k <= 1 or needs.waves <= MAX_SPLIT_WAVES
        return needs if could_win or plan in picks else None

    return check


def bind(machine: Machine, call: Call, plan: LtPlan) -> Bound:
    needs = fit(machine, call, plan)
    algo = algorithms.to_algo(machine.gpu, plan, Types(call.dtype, call.out_dtype))
    assert needs and algo, "only a plan that fits is bound"
    return Bound(machine.matmul(call).launcher(algo, needs.workspace_bytes), needs.workspace_bytes)
