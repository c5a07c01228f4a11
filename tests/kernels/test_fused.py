"""Our kernels are the last resort, so the rule that picks one must serve every call."""

import random
from dataclasses import replace

import pytest

from lttune.core.call import Call, addresses
from lttune.core.dtypes import DEQUANT_DTYPES
from lttune.core.plan import KernelPlan
from lttune.core.problem import MAX_K, MAX_SIZE, Problem
from lttune.kernels import fused
from tests.dry_gpu import A100, GPUS, H100, H200, DryGpu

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
        out_dtype = rng.choice([*DEQUANT_DTYPES, "int32"])
        call = Call(m, k, n, *strides, n + rng.randrange(2), "int8", out_dtype)
        yield call._replace(x_alignment_bytes=alignment, constant_weights=m % 2 == 0)


def launched(dry, call, plan):
    dry.launches.clear()
    fused.bind(dry.gpu, call, plan).launch(0, addresses(), 0)
    return dry.launches[-1]


@on_every_gpu
def test_every_call_has_plans_that_the_gpu_can_launch(gpu, monkeypatch):
    dry = DryGpu(monkeypatch, gpu)
    for call in random_calls(100):
        assert fused.hints(gpu, call), call
        plans = [*fused.hints(gpu, call), fused.general(gpu)]
        # Larger outputs are checked for a plan alone: no GPU has the memory for them.
        for plan in plans if call.m * call.n <= 2**37 else []:
            assert fused.fits(gpu, call, plan), (call, plan)
            launch = launched(dry, call, plan)
            assert launch.threads in range(32, 1025, 32), (call, plan)
            assert launch.shared_bytes <= gpu.shared_bytes, (call, plan)
            assert 0 < launch.blocks < 2**31, (call, plan)
            assert plan.kernel != "hopper" or gpu.arch == 90
            assert not (launch.fields["x_stride"] | launch.fields["w_stride"]) % 16
            assert (len(dry.launches) == 1) == call.inputs_are_aligned


@pytest.mark.parametrize("largest_cluster", [0, 1, 2, 8])
def test_a_cluster_that_the_gpu_has_no_room_for_runs_as_single_blocks(largest_cluster, monkeypatch):
    dry, rng = DryGpu(monkeypatch), random.Random(0)
    dry.largest_cluster, hopper, sizes = largest_cluster, fused.FAMILIES["hopper"], set()
    for call in random_calls(400):
        values = (value for axis in hopper.axes for value in rng.choice(axis.values))
        plan = KernelPlan.of("hopper", **(p := hopper.params(*values)))
        if call.m * call.n > 2**37 or not fused.fits(H100, call, plan):
            continue
        launch = launched(dry, call, plan)
        sizes.add(size := p["cluster_m"] * p["cluster_n"] * p["split_k"])
        if size <= largest_cluster:
            assert launch.cluster == size
        else:
            single = plan.changed({"cluster_m": 1, "cluster_n": 1, "split_k": 1})
            assert fused.fits(H100, call, single), (call, plan)
            assert launch == launched(dry, call, single)
    assert sizes == {1, 2, 4}


@on_every_gpu
def test_the_default_kernel_suits_the_size_and_the_gpu(gpu):
    defaults = [fused.hints(gpu, Call.dense(Problem(m, 4096, 4096)))[0] for m in (1, 2048)]
    usual = {75: ["plain", "plain"], 90: ["decode", "hopper"]}.get(gpu.arch, ["decode", "ampere"])
    assert [plan.kernel for plan in defaults] == usual


def test_a_plan_of_another_release_does_not_fit():
    gpu, call = A100, Call.dense(Problem(64, 4096, 4096))
    plan = fused.hints(gpu, call)[0]
    strangers = KernelPlan("gone", plan.params), plan.changed({"tile_m": 7}), plan.changed({"z": 1})
    assert not any(fused.fits(gpu, call, stranger) for stranger in strangers)


@pytest.mark.parametrize("shape", [(300, 4096, 28672), (1100, 4096, 28672), (3200, 14336, 4096)])
def test_many_waves_get_two_warpgroups_by_default(shape):
    call = Call.dense(Problem(*shape, "gemm_dequant", "int8", "bfloat16"))
    assert fused.hints(H100, call)[0].settings["groups"] == 2


def layer_call(m, k, n, variant="constant_weights"):
    return Call.dense(Problem(m, k, n, "gemm_dequant", "int8", "bfloat16", variant))


@pytest.mark.parametrize(
    ("gpu", "m", "variant", "window", "reads_w_once"),
    [
        (H100, 16, "constant_weights", 4, 1),
        (H200, 64, "constant_weights", 4, 1),
        (replace(H200, sm_count=78), 16, "constant_weights", 7, 1),
        (H100, 65, "constant_weights", 0, 1),
        (H100, 257, "constant_weights", 0, 0),
        (H100, 16, "", 0, 0),
    ],
)
def test_how_the_weights_are_fetched(gpu, m, variant, window, reads_w_once, monkeypatch):
    hopper = fused.FAMILIES["hopper"]
    plan = KernelPlan.of("hopper", **hopper.params(64, 64, 256, 1, 0, 0, 1, 1, 1, 221, 4))
    fields = launched(DryGpu(monkeypatch, gpu), layer_call(m, 4096, 4096, variant), plan).fields
    assert (fields["schedule.window"], fields["schedule.reads_w_once"]) == (window, reads_w_once)


def test_a_window_is_shorter_than_its_ring(monkeypatch):
    """Or the producer would wait for a stage that it has already filled again."""
    dry, rng, hopper = DryGpu(monkeypatch), random.Random(0), fused.FAMILIES["hopper"]
    windows = set()
    for _ in range(500):
        values = (value for axis in hopper.axes for value in rng.choice(axis.values))
        plan = KernelPlan.of("hopper", **hopper.params(*values))
        if fused.fits(H100, call := layer_call(rng.randint(1, 64), 4096, 4096), plan):
            fields = launched(dry, call, plan).fields
            assert fields["schedule.window"] < fields["schedule.ring.stages"]
            windows.add(fields["schedule.window"])
    assert {0, 2, 4, 8} <= windows


@pytest.mark.parametrize("sm_count", [78, 114, 132])
@pytest.mark.parametrize("layer", [(4096, 6144), (2560, 6144), (4096, 2560), (8192, 1280)])
def test_a_narrow_layers_default_leaves_sms_for_the_next_kernels(sm_count, layer, monkeypatch):
    dry, call = DryGpu(monkeypatch, replace(H100, sm_count=sm_count)), layer_call(1, *layer)
    launch = launched(dry, call, fused.hints(dry.gpu, call)[0])
    assert launch.name == "hopper"
    assert 0.4 * sm_count < launch.blocks < 0.86 * sm_count


@pytest.mark.parametrize(("gpu", "layer"), [(H100, (768, 768)), (A100, (4096, 4096))])
def test_constant_weights_stay_on_decode_where_no_ring_is_faster(gpu, layer):
    assert fused.hints(gpu, layer_call(1, *layer))[0].kernel == "decode"
