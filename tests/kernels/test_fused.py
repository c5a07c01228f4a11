"""Our kernels are the last resort, so the rule that picks one must serve every call."""

import random

import pytest

from lttune.cache.entry import Entry, Origin, Role
from lttune.core.plan import KernelPlan
from lttune.core.problem import DEQUANT_DTYPES, MAX_K, MAX_SIZE, Problem
from lttune.cuda.driver import Gpu
from lttune.cuda.lt.matmul import Geometry
from lttune.kernels import fused
from lttune.kernels.call import Call
from lttune.ops import GEMM_DEQUANT

KIB, MIB = 2**10, 2**20
GPUS = [
    Gpu(0, "A100", 80, 108, 40 * MIB, 163 * KIB),
    Gpu(0, "L4", 89, 58, 48 * MIB, 99 * KIB),
    Gpu(0, "H100", 90, 132, 50 * MIB, 227 * KIB),
    Gpu(0, "RTX 5090", 120, 170, 96 * MIB, 99 * KIB),
]
on_every_gpu = pytest.mark.parametrize("gpu", GPUS, ids=lambda gpu: f"sm_{gpu.arch}")


def random_calls(count):
    rng = random.Random(0)

    def size(most, *notable):
        return rng.choice([*notable, most, *(round(most ** rng.random()) for _ in range(4))])

    for _ in range(count):
        m, k, n = size(MAX_SIZE, 1, 8, 9, 33), size(MAX_K, 1, 1001, 4096), size(MAX_SIZE, 1, 51865)
        if rng.random() < 0.5:
            strides, alignment = [k + -k % 16] * 2, 256
        else:
            strides = [rng.choice([k, k, k + 1, k + 16, 0]) for _ in "xw"]
            alignment = rng.choice([1, 4, 16, 256])
        geometry = Geometry(m, k, n, *strides, n + rng.randrange(2), alignment)
        yield Call(geometry, rng.choice([*DEQUANT_DTYPES, "int32"]))


@pytest.fixture
def launches(monkeypatch):
    """The threads, shared memory and blocks that binding asks of the GPU."""
    asked = []

    class Kernel:
        def __init__(self, gpu, build, threads, *, shared_bytes=0, cluster=1, **_):
            self.block, self.clusters = (threads, shared_bytes), gpu.sm_count // cluster

        def resident_clusters(self):
            return self.clusters

        def launcher(self, blocks):
            asked.append((*self.block, blocks))

    for kernel in fused.KERNELS.values():
        monkeypatch.setattr(f"{type(kernel).__module__}.Kernel", Kernel)
    return asked


@on_every_gpu
def test_every_call_has_plans_that_the_gpu_can_launch(gpu, launches):
    for call in random_calls(200):
        plans, g = fused.hints(gpu, call), call.geometry
        assert plans, call
        # Larger outputs are checked for a plan alone: no GPU has the memory for them.
        for plan in plans if g.m * g.n <= 2**37 else []:
            assert fused.bind(gpu, call, plan), (call, plan)
            threads, shared_bytes, blocks = launches.pop()
            assert threads in range(32, 1025, 32), (call, plan)
            assert shared_bytes <= gpu.shared_bytes, (call, plan)
            assert 0 < blocks < 2**31, (call, plan)
            assert plan.kernel != "hopper" or gpu.arch == 90
            if (g.x_stride | g.w_stride | g.input_alignment_bytes) % 16:
                assert plan.settings["unaligned"], (call, plan)


@on_every_gpu
def test_every_tile_that_fits_is_within_the_shared_memory(gpu, launches):
    call = Call.dense(Problem(8, 4096, 4096))
    for kernel in fused.KERNELS.values():
        for tile in kernel.axes[0].values:
            fused.bind(gpu, call, kernel.axes[0].applied(kernel.family.origins[0], tile))
    assert 0 < max(shared_bytes for _, shared_bytes, _ in launches) <= gpu.shared_bytes


@on_every_gpu
def test_the_default_kernel_suits_the_size_and_the_gpu(gpu):
    defaults = [fused.hints(gpu, Call.dense(Problem(m, 4096, 4096)))[0] for m in (1, 2048)]
    assert [plan.kernel for plan in defaults] == [
        "decode",
        "hopper" if gpu.arch == 90 else "ampere",
    ]


def test_a_plan_of_another_release_does_not_fit():
    gpu, call = GPUS[0], Call.dense(Problem(64, 4096, 4096))
    plan = fused.hints(gpu, call)[0]
    strangers = KernelPlan("gone", plan.params), plan.changed({"tile_m": 7}), plan.changed({"z": 1})
    assert [fused.bind(gpu, call, stranger) for stranger in strangers] == [None] * 3


@pytest.mark.parametrize(
    ("m", "speedup", "suits"),
    [(2048, 1, True), (1900, 1, True), (1100, 1, False), (1500, 1.01, False), (1500, 1.3, True),
     (1100, None, True), (1, 1, True)],
)  # fmt: skip
def test_a_row_is_passed_over_where_its_last_wave_wastes_more_than_it_gained(m, speedup, suits):
    tile = {"tile_m": 256, "tile_n": 128, "tile_k": 128, "groups": 2, "swapped": 0, "pingpong": 0}
    rest = {"cluster_m": 2, "cluster_n": 1, "split_k": 1, "pipeline_kib": 221, "band": 4}
    tuned = Problem(2048, 14336, 4096, "gemm_dequant", "int8", "bfloat16")
    plan = KernelPlan.of("hopper", **tile, **rest)
    row = Entry(tuned, plan, 1.0, 0, Role.BEST, Origin(), default_time_ms=speedup)
    assert GEMM_DEQUANT.suits(GPUS[2], Call.dense(tuned._replace(m=m)), row) == suits


@pytest.mark.parametrize("shape", [(300, 4096, 28672), (1100, 4096, 28672), (3200, 14336, 4096)])
def test_many_waves_get_two_warpgroups_by_default(shape):
    call = Call.dense(Problem(*shape, "gemm_dequant", "int8", "bfloat16"))
    assert fused.hints(GPUS[2], call)[0].settings["groups"] == 2
