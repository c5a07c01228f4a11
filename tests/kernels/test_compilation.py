"""Every kernel compiles without a remark.

All combinations would take many minutes. So each tile is compiled once for each architecture,
while the output dtypes, with whole or ragged rows, take turns.
"""

import itertools
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from lttune.core.call import Call
from lttune.core.dtypes import DEQUANT_DTYPES, FP8, HALF_DTYPES
from lttune.core.problem import Problem
from lttune.core.resources import data_folder
from lttune.cuda import nvrtc
from lttune.cuda.checking import reference, workbench
from lttune.kernels import fused, gather_tiles, quantize
from lttune.kernels.binding import gemm_build
from lttune.ops import GATHER
from lttune.ops.dense import float_gemm
from lttune.ops.gather import plans as gather_plans

ARCHS = (80, 89, 90, 120)
ONLY_ON = {"hopper": (90,)}
WHOLE_N, RAGGED_N = 4096, 4099


def calls(dtypes):
    """Each kind of output in turn. Their count is odd, so each meets every architecture."""
    outputs = [*itertools.product(dtypes, (WHOLE_N, RAGGED_N)), (dtypes[0], WHOLE_N)]
    return [Call.dense(Problem(8, 4096, n, out_dtype=dtype)) for dtype, n in outputs]


def gather_jobs():
    """Every int8 tile and every fifth float one, while sizes, outputs and architectures rotate."""
    archs, sizes = itertools.cycle(ARCHS), itertools.cycle([(64, 64), (5, 3), (6, 12)])
    for dtype in GATHER.dtypes:
        tiles = list(gather_tiles.tiles(dtype).values())
        outputs = itertools.cycle(DEQUANT_DTYPES[::-1] if dtype == "int8" else [dtype])
        for tile in tiles[:: 1 if dtype == "int8" else 5]:
            problem = Problem(8, *next(sizes), GATHER.name, dtype, next(outputs), "experts4")
            yield gather_plans.build(GATHER.tuned_call(problem), tile), next(archs)


def all_jobs():
    builds = [workbench.BUILD, reference.COMPARE_BUILD, gather_plans.ROUTE_BUILD]
    builds += map(reference.product_build, (*GATHER.dtypes, *HALF_DTYPES, FP8))
    builds += [gemm_build(call, "gemm/dequant") for call in calls(DEQUANT_DTYPES)]
    for dtype, out_dtype in ("bfloat16", "bfloat16"), ("float16", "float32"), (FP8, "float16"):
        call = Call.dense(Problem(8, 64, 64, "gemm", dtype, out_dtype))
        builds += [float_gemm.plain_build(call), gemm_build(call, "operands/copy_terms")]
    builds += itertools.starmap(quantize.build, itertools.product(DEQUANT_DTYPES, (True, False)))
    jobs = list(itertools.product(dict.fromkeys(builds), ARCHS))
    for name, kernel in fused.FAMILIES.items():
        tiles, turns = kernel.axes[0], itertools.cycle(calls((*DEQUANT_DTYPES, "int32")))
        for tile, arch in itertools.product(tiles.values, ONLY_ON.get(name, ARCHS)):
            plan = tiles.applied(kernel.family.origins[0], tile)
            jobs.append((fused.build(next(turns), plan), arch))
    return [*jobs, *gather_jobs()]


JOBS = all_jobs()


@pytest.fixture(scope="module")
def compiling(request):
    """Start all the selected jobs, so that they use every core."""
    selected = [
        item.callspec.params["job"]
        for item in request.session.items
        if "compiling" in item.fixturenames
    ]
    pool = ThreadPoolExecutor(os.cpu_count())
    yield {job: pool.submit(nvrtc.compile_build, *job) for job in selected}
    pool.shutdown(cancel_futures=True)


@pytest.mark.parametrize("job", JOBS, ids=lambda job: f"sm_{job[1]} {job[0]}")
def test_compiles_cleanly(job, compiling):
    cubin, log = compiling[job].result()
    assert log == ""
    assert cubin.startswith(b"\x7fELF")


@pytest.mark.parametrize("source", sorted(p.stem for p in data_folder("cuda_src").rglob("*.cu")))
def test_each_source_meets_every_architecture_and_output(source):
    own = [(dict(build.macros), arch) for build, arch in JOBS if build.name == source]
    assert {arch for _, arch in own} == set(ONLY_ON.get(source, ARCHS))
    if source in ("dequant", *fused.FAMILIES):
        outputs = {(macros["OUT_DTYPE"], macros["WHOLE_VECTORS"]) for macros, _ in own}
        assert outputs >= set(itertools.product(DEQUANT_DTYPES, (0, 1)))
