"""A gather-GEMM-scatter set up for timing and checking, on made-up rules of a problem's size."""

import math
from collections.abc import Callable
from functools import cached_property
from typing import Any

from lttune.cache.entry import Settings
from lttune.core.call import addresses
from lttune.core.dtypes import ITEM_BYTES
from lttune.core.plan import Plan
from lttune.core.problem import Problem
from lttune.cuda.checking import reference
from lttune.cuda.checking.reference import Product, Reference
from lttune.cuda.checking.workbench import Workbench
from lttune.errors import CudaError
from lttune.kernels import gather_tiles
from lttune.ops.dense.rig import ACTIVATIONS, OUTPUT, SCRATCH, WEIGHTS
from lttune.ops.gather import plans as gather_plans
from lttune.ops.gather.plans import GatherCall, Routing
from lttune.ops.gather.table import Table, schedule

# Launches take turns on so many routings, so that a few tokens do not find their experts in L2.
_ROUTINGS = 32


def groups_per_row(groups: int) -> int:
    """A voxel on a surface has about a third of its neighbours."""
    return math.ceil(groups / 3)


class GatherRig:
    def __init__(
        self, bench: Workbench, problem: Problem, settings: Settings, call: GatherCall
    ) -> None:
        import numpy

        self._bench, self._problem = bench, problem
        p, in_rows, item_bytes = problem, call.first.m, ITEM_BYTES[problem.dtype]
        self._y_bytes = call.out_rows * p.n * ITEM_BYTES[p.out_dtype]
        tiles = gather_tiles.tiles(p.dtype).values()
        sizes_bytes = {
            OUTPUT: self._y_bytes,
            ACTIVATIONS: in_rows * p.k * item_bytes,
            WEIGHTS: call.groups * p.k * p.n * item_bytes,
            SCRATCH: max(gather_plans.scratch_bytes(call, tile) for tile in tiles),
            reference.BUFFER: reference.reference_bytes(p, call.out_rows),
        }
        bench.reserve(sizes_bytes)
        out, self._scratch = (bench.buffer(b, sizes_bytes[b]) for b in (OUTPUT, SCRATCH))
        x, w = (bench.random_values(b, sizes_bytes[b], p.dtype) for b in (ACTIVATIONS, WEIGHTS))
        self._at = addresses(x=x, w=w, out=out, **bench.random_terms(call.first, call.groups))

        random, pair = numpy.random.default_rng(0), numpy.arange(p.m, dtype="int32")
        self._routings, self._experts = 1, 0
        if isinstance(call.rules, Routing):
            self._routings = 1 if settings.warm else min(_ROUTINGS, math.ceil(2**20 / p.m))
            experts = random.integers(call.groups, size=(self._routings, p.m), dtype="int32")
            self._experts = bench.upload("the routings", experts)
            group, gather, scatter = experts[0], pair // call.rules.top_k, pair
        else:
            scatter, turn = divmod(pair, groups_per_row(call.groups))
            # Rows that use nearly the same groups leave steps partly empty, as real ones do.
            first = random.integers(call.groups, size=call.out_rows)[scatter]
            group = (first + 2 * turn + random.integers(2, size=p.m)) % call.groups
            gather = ((scatter + 37 * group) % in_rows).astype("int32")
        order = numpy.argsort(group, kind="stable")
        self._gather, self._scatter = gather[order], scatter[order]
        self._counts = numpy.bincount(group, minlength=call.groups).tolist()
        self._call = call if isinstance(call.rules, Routing) else self._with_table(numpy, call)

    def _with_table(self, numpy: Any, call: GatherCall) -> GatherCall:
        lists, *sizes = schedule(numpy, self._gather, self._scatter, self._counts, call.out_rows)
        return call._replace(rules=Table(self._bench.upload("the rulebook", lists), *sizes))

    def launcher(self, plan: Plan) -> Callable[[int], None]:
        if (tile := gather_tiles.tile_of(self._problem.dtype, plan)) is None:
            raise CudaError(f"{plan} does not fit {self._problem}")
        bound = gather_plans.bind(self._bench.gpu, self._call, tile)

        def launch(turn: int) -> None:
            experts = self._experts + 4 * self._problem.m * (turn % self._routings)
            bound.launch(self._bench.stream.ptr, self._at._replace(rules=experts), self._scratch)

        return launch

    @cached_property
    def _reference(self) -> Reference:
        p, at = self._problem, self._at
        in_rows = self._bench.upload("gathered rows", self._gather)
        out_rows = self._bench.upload("scattered rows", self._scatter)
        strides = (1, p.k, 1) if p.dtype == "int8" else (p.n, 1, 0)
        products = []
        for group, count in enumerate(self._counts):
            w = at.w + group * p.k * p.n * ITEM_BYTES[p.dtype]
            terms = at.w_scale and at.w_scale + 4 * group * p.n, at.x_scale, 0
            products.append(Product(count, at.x, w, *strides, *terms, in_rows, out_rows))
            in_rows, out_rows = in_rows + 4 * count, out_rows + 4 * count
        return Reference(self._bench, p, self._call.out_rows, products)

    def is_right(self, plan: Plan) -> bool:
        self._bench.poisoned(OUTPUT, self._y_bytes)
        self.launcher(plan)(0)
        terms = self._problem.k * math.ceil(self._problem.m / self._call.out_rows)
        return self._reference.matches(self._at.out, terms)
