"""A gather-GEMM-scatter set up for timing and checking, on made-up rules of a problem's size."""

import math
from collections.abc import Callable
from functools import cached_property

from lttune.cache.entry import Settings
from lttune.core.call import addresses
from lttune.core.dtypes import ITEM_BYTES
from lttune.core.grouped_call import GroupedCall
from lttune.core.plan import Plan
from lttune.core.problem import Problem
from lttune.cuda.checking import reference
from lttune.cuda.checking.reference import Product, Reference
from lttune.cuda.checking.workbench import Workbench
from lttune.cuda.libraries import cupy_errors, load_cupy
from lttune.errors import CudaError
from lttune.kernels import grouped
from lttune.kernels.grouped import route, rulebook
from lttune.ops.dense.rig import ACTIVATIONS, OUTPUT, SCRATCH, WEIGHTS
from lttune.ops.operation import Rig

# Launches take turns on so many routings, so that a few tokens do not find their experts in L2.
_ROUTINGS = 32
# Real routing is uneven: the expert of rank r is favoured by r to the minus this.
_SKEW = 0.5


def groups_per_row(groups: int) -> int:
    """A voxel on a surface has about a third of its neighbours."""
    return math.ceil(groups / 3)


class GatherRig(Rig):
    def __init__(
        self, bench: Workbench, problem: Problem, settings: Settings, call: GroupedCall
    ) -> None:
        import numpy

        self._bench, self._problem = bench, problem
        p, in_rows, item_bytes = problem, call.first.m, ITEM_BYTES[problem.dtype]
        self._y_bytes = call.out_rows * p.n * ITEM_BYTES[p.out_dtype]
        sizes_bytes = {
            OUTPUT: self._y_bytes,
            ACTIVATIONS: in_rows * p.k * item_bytes,
            WEIGHTS: call.groups * p.k * p.n * item_bytes,
            SCRATCH: route.sorted_bytes(call.choices) if call.is_routed else 0,
            reference.BUFFER: reference.reference_bytes(p, call.out_rows),
        }
        bench.reserve(sizes_bytes)
        out, self._scratch = (bench.buffer(b, sizes_bytes[b]) for b in (OUTPUT, SCRATCH))
        x, w = (bench.random_values(b, sizes_bytes[b], p.dtype) for b in (ACTIVATIONS, WEIGHTS))
        self._at = addresses(x=x, w=w, out=out, **bench.random_terms(call.first, call.groups))

        random, pair = numpy.random.default_rng(0), numpy.arange(p.m, dtype="int32")
        self._routings, self._experts = 1, 0
        if call.is_routed:
            self._routings = 1 if settings.warm else min(_ROUTINGS, math.ceil(2**20 / p.m))
            shares = numpy.arange(1, call.groups + 1) ** -_SKEW
            ranks = random.choice(call.groups, (self._routings, p.m), p=shares / shares.sum())
            turns = random.integers(call.groups, size=(self._routings, 1))
            experts = ((ranks + turns) % call.groups).astype("int32")
            self._experts = bench.upload("the routings", experts)
            group, gather, scatter = experts[0], pair // call.choices.top_k, pair
        else:
            scatter, turn = divmod(pair, groups_per_row(call.groups))
            # Rows that use nearly the same groups leave steps partly empty, as real ones do.
            first = random.integers(call.groups, size=call.out_rows)[scatter]
            group = (first + 2 * turn + random.integers(2, size=p.m)) % call.groups
            gather = ((scatter + 37 * group) % in_rows).astype("int32")
        order = numpy.argsort(group, kind="stable")
        self._gather, self._scatter = gather[order], scatter[order]
        self._counts = numpy.bincount(group, minlength=call.groups).tolist()
        self._call = call if call.is_routed else self._with_schedule(call)

    def _with_schedule(self, call: GroupedCall) -> GroupedCall:
        with self._bench.stream, cupy_errors("preparing a rulebook"):
            gather, scatter = map(load_cupy().asarray, (self._gather, self._scatter))
            sizes = self._counts, call.first.m, call.out_rows
            rules, self._lists = rulebook.schedule(self._bench.gpu, gather, scatter, *sizes)
        return call._replace(rules=rules)

    def launcher(self, plan: Plan) -> Callable[[int], None]:
        if not grouped.fits(self._bench.gpu, self._call, plan):
            raise CudaError(f"{plan} does not fit {self._problem}")
        bound = grouped.bind(self._bench.gpu, self._call, plan)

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
