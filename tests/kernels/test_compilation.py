"""Every kernel compiles without a remark.

All combinations would take many minutes. So each tile is compiled for two architectures, while
these and the outputs take turns: each dtype, with whole or ragged rows, zero points, gates
and activations.
"""

import itertools
import os
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from lttune.core.call import GATES, Call, TermLayout, addresses
from lttune.core.dtypes import DEQUANT_DTYPES, FP8, HALF_DTYPES
from lttune.core.problem import Problem
from lttune.core.resources import data_folder
from lttune.core.scheme import Scheme
from lttune.cuda import nvrtc
from lttune.cuda.checking import reference, workbench
from lttune.kernels import fused, grouped, quantize, realign, sum_choices
from lttune.kernels.binding import gemm_build
from lttune.kernels.grouped import route, rulebook
from lttune.kernels.quantize import Norm, QuantizeCall
from lttune.ops import GATHER
from tests.dry_gpu import GPUS, DryGpu

GPU_OF = {gpu.arch: gpu for gpu in GPUS}
ARCHS, FUSED_ARCHS = tuple(GPU_OF), tuple(GPU_OF)[1:]
ONLY_ON = dict.fromkeys(("hopper", "hopper_experts"), (90,))
ONLY_ON |= dict.fromkeys(("ampere", "decode", "decode_experts", "gather", "route"), FUSED_ARCHS)
WHOLE_N, RAGGED_N = 4096, 4099
ZERO_POINTS = TermLayout("x_zero_point", dtype="int32"), TermLayout("w_sums", dtype="int32")


def calls(dtypes):
    """Each kind of output in turn. Their count is odd, so each meets every architecture."""
    outputs = itertools.product(dtypes, (WHOLE_N, RAGGED_N))
    found = [Call.dense(Problem(8, 4096, n, out_dtype=dtype)) for dtype, n in outputs]
    gated = [
        call._replace(gate=gate) for call, gate in zip(found, (*GATES, GATES[0]), strict=False)
    ]
    activated = [
        call._replace(activation=name) for call, name in zip(found, GATES[1:], strict=False)
    ]
    return [*found, *gated, *activated, found[0]._replace(terms=found[0].terms + ZERO_POINTS)]


def tiles(name):
    family = (fused.FAMILIES | grouped.FAMILIES)[name].family
    return [family.axes[0].applied(family.origins[0], tile) for tile in family.axes[0].values]


def quantize_builds():
    """Every scheme, while dtypes and alignments take turns."""
    layouts = itertools.cycle(itertools.product((4096, 3420, 43653), DEQUANT_DTYPES))
    flags = (False, True)
    for scheme in itertools.starmap(Scheme, itertools.product(flags, flags, flags, (0, 64, 1024))):
        k, dtype = next(layouts)
        if not (scheme.static and scheme.per_tensor):
            yield quantize.build(QuantizeCall(8, k, dtype, k, 256, k, scheme))
    for residual_stride, (k, dtype) in zip((None, 4096, 2), layouts, strict=False):
        scheme = Scheme(rotation=1024, fp8=residual_stride == 2)
        norm = Norm(1e-6, *[residual_stride is None] * 2)
        call = QuantizeCall(8, k, dtype, k, 256, k, scheme)
        yield quantize.build(call._replace(norm=norm, residual_stride=residual_stride))
        norm = Norm(1e-6, True, residual_stride != 4096, True, 2, k, residual_stride and k)
        yield quantize.build(call._replace(norm=norm, residual_stride=residual_stride))
        yield sum_choices.build(sum_choices.SumCall(8, 2, k, dtype, k, 256, "bfloat16", 2, 1))


def grouped_jobs():
    """Every int8 tile and every fifth float one, while sizes, outputs and architectures rotate."""
    archs, sizes = itertools.cycle(FUSED_ARCHS), itertools.cycle([(64, 64), (5, 4), (6, 12)])
    outputs, gates = itertools.cycle(DEQUANT_DTYPES), itertools.cycle(("", *GATES))
    for name, dtype in itertools.product(grouped.FAMILIES, GATHER.dtypes):

        def next_call(name=name, dtype=dtype):
            is_int8, own_sizes = dtype == "int8", next(sizes) if name == "gather" else (64, 64)
            form = (next(outputs), "experts4") if is_int8 else (dtype, "groups4")
            call = GATHER.tuned_call(Problem(8, *own_sizes, GATHER.name, dtype, *form))
            return call._replace(first=call.first._replace(gate=next(gates) * is_int8))

        known = [plan for plan in tiles(name) if grouped.fits(GPU_OF[90], next_call(), plan)]
        if name == "gather":
            turns = zip(known[:: 1 if dtype == "int8" else 5], archs, strict=False)
        else:
            turns = in_turns(known, ONLY_ON[name]) if known else ()
        yield from ((grouped.builds(next_call(), plan)[0], arch) for plan, arch in turns)


def fp8_jobs():
    turns = itertools.cycle(calls(DEQUANT_DTYPES)[:6])
    for name, archs in (
        ("decode", itertools.cycle((89, 90, 100, 120))),
        ("hopper", itertools.repeat(90)),
    ):
        for plan, arch in zip(tiles(name)[::2], archs, strict=False):
            if fused.fits(GPU_OF[arch], call := next(turns)._replace(dtype=FP8), plan):
                yield fused.builds(call, plan)[0], arch


def all_jobs():
    builds = [
        workbench.BUILD,
        reference.COMPARE_BUILD,
        realign.BUILD,
        rulebook.BUILD,
        *quantize_builds(),
    ]
    builds += map(reference.product_build, (*GATHER.dtypes, *HALF_DTYPES, FP8))
    builds += [gemm_build(call, "gemm/dequant") for call in calls(DEQUANT_DTYPES)]
    for dtype, out_dtype in ("bfloat16", "bfloat16"), ("float16", "float32"), (FP8, "float16"):
        call = Call.dense(Problem(8, 64, 64, "gemm", dtype, out_dtype))
        builds += [*fused.builds(call, *tiles("plain")), gemm_build(call, "operands/copy_terms")]
    builds += [fused.builds(call, *tiles("plain"))[0] for call in calls(DEQUANT_DTYPES)]
    jobs = [(route.BUILD, arch) for arch in FUSED_ARCHS]
    for _, same_source in itertools.groupby(sorted(set(builds)), lambda build: build.source):
        jobs += in_turns(list(same_source), ARCHS)
    for name in "hopper", "ampere", "decode":
        turns = itertools.cycle(outputs := calls((*DEQUANT_DTYPES, "int32")))
        for plan, arch in in_turns(tiles(name), ONLY_ON[name], len(outputs)):
            call = next(call for call in turns if fused.fits(GPU_OF[arch], call, plan))
            jobs.append((fused.builds(call, plan)[0], arch))
    return [*jobs, *grouped_jobs(), *fp8_jobs()]


def in_turns(items, archs, fewest=0):
    """Each item on two architectures, or on more where that leaves one out or gives too few."""
    count = min(len(archs), max(2, -(-max(len(archs), fewest) // len(items))))
    return list(zip([item for item in items for _ in range(count)], itertools.cycle(archs)))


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


@pytest.mark.slow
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
        assert any("HAS_X_ZERO_POINT" in macros for macros, _ in own)
        assert any(macros["GATE"] in GATES for macros, _ in own)


@pytest.mark.slow
@pytest.mark.parametrize("gpu", GPUS, ids=lambda gpu: f"sm_{gpu.arch}")
def test_the_fullest_plan_is_within_the_shared_memory(gpu, monkeypatch):
    """The compiler says how much is static, so a wrong count of it would show."""
    dry, call = DryGpu(monkeypatch, gpu), calls(DEQUANT_DTYPES)[-1]._replace(m=512)
    for plan in itertools.chain(*map(tiles, fused.FAMILIES)):
        if fused.fits(gpu, call, plan):
            fused.bind(gpu, call, plan).launch(0, addresses(), 0)

    def rough_bytes(launch):
        macros = dict(launch.build.macros)
        return launch.shared_bytes + 24 * macros.get("TILE_N", 0) + 16 * macros.get("TILE_M", 0)

    fullest = max(dry.launches, key=rough_bytes)
    log = nvrtc.compile_build(fullest.build, gpu.arch, "--ptxas-options=-v")[1]
    assert fullest.shared_bytes + int(re.search(r"(\d+) bytes smem", log)[1]) <= gpu.shared_bytes
