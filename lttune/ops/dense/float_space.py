"""The part of cuBLASLt's float space that is worth searching on one shape.

Some of its algorithms have hundreds of tiles, each with thousands of settings. Of those, only the
ones that the heuristic uses take part, with the tiles that share this shape out well over the SMs.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache

from lttune.core.call import Call
from lttune.core.cublaslt_names import TILES
from lttune.core.plan import LtPlan, Plan
from lttune.core.space import Axis, Family, Space
from lttune.cuda.driver import Gpu
from lttune.cuda.lt.algorithms import Types
from lttune.cuda.lt.cublaslt import Reduction
from lttune.cuda.machine import Machine
from lttune.ops.dense import lt_plans

# Of a large algorithm, so many tiles are searched, and the best of them are screened at once.
_KEPT_TILES, _HINTED_TILES = 48, 14
_SPLITS = (1, 2, 3, 4)
# A tile's time for each step along K is its area, plus this many times the rows that it loads.
_LOAD_COST, _SPLIT_COST = 64, 1.3


@cache
def _sides(tile: int) -> tuple[int, int]:
    """Channels and tokens. A tile that is newer than our names counts as a common one."""
    channels, tokens = map(int, TILES.get(tile, "128x128").split("x"))
    return channels, tokens


def _estimate(sm_count: int, call: Call, tile: int) -> tuple[float, int]:
    """A rough cost, good only for ranking, and the split of K that gives it."""
    channels, tokens = _sides(tile)
    blocks = math.ceil(call.n / channels) * math.ceil(call.m / tokens)
    step = channels * tokens + _LOAD_COST * (channels + tokens)
    return min(
        (math.ceil(blocks * s / sm_count) / s * step * (_SPLIT_COST if s > 1 else 1), s)
        for s in _SPLITS
    )


def _origins(family: Family, picks: Sequence[LtPlan]) -> tuple[Plan, ...]:
    """Each tile exists only with some of the custom options, so there is an origin for each."""
    (options,) = (axis.values for axis in family.axes if axis.names == ("custom_option",))
    numbers = dict.fromkeys([*(pick.custom_option for pick in picks), *(o for (o,) in options)])
    plain = replace(picks[0], split_k=1, reduction=0)
    return tuple(replace(plain, custom_option=number) for number in list(numbers)[:8])


def _promising(gpu: Gpu, call: Call, space: Space, family: Family) -> Iterator[Plan]:
    """A plan that fits for each tile, the least costly first."""
    costs = {value: _estimate(gpu.sm_count, call, value[0]) for value in family.axes[0].values}
    for value in sorted(costs, key=costs.__getitem__)[: 4 * _KEPT_TILES]:
        if start := space.start(family, value):
            count = costs[value][1]
            split = start.changed({"split_k": count, "reduction": Reduction.COMPUTE_TYPE.value})
            yield split if count > 1 and space.fit(split) else start


def narrowed(machine: Machine, call: Call, picks: Sequence[LtPlan], workspace_bytes: int) -> Space:
    hints: list[Plan] = list(picks)
    families: list[Family] = []
    space = Space(hints, families, lt_plans.checker(machine, call, workspace_bytes, picks))
    for family in lt_plans.families(machine, Types(call.dtype, call.out_dtype)):
        tiles = family.axes[0]
        if len({tile for tile, _ in tiles.values}) <= lt_plans.MANY_TILES:
            families.append(family)
        elif own := [pick for pick in picks if pick.family == family.name]:
            whole = Family(_origins(family, own), family.axes)
            kept = list(itertools.islice(_promising(machine.gpu, call, space, whole), _KEPT_TILES))
            hints += [plan for plan in kept[:_HINTED_TILES] if plan not in picks]
            values = dict.fromkeys(whole.features(plan)[0][2] for plan in (*own, *kept))
            # The search tries the last of equally unknown values first.
            axes = Axis(tiles.names, tuple(reversed(values))), *family.axes[1:]
            families.append(Family(whole.origins, axes))
    return space
