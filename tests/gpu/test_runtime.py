import logging
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

import lttune
from lttune.cache.entry import Origin, Source
from lttune.cache.lookup import Cache
from lttune.core.call import Call
from lttune.core.plan import KernelPlan, LtPlan
from lttune.core.problem import MAX_K, Problem
from lttune.core.scheme import MAX_ZERO_POINT_K
from lttune.cuda.lt.matmul import Matmul
from lttune.errors import CacheWarning
from lttune.kernels import fused
from lttune.ops.dense import unfused
from tests.gpu.cases import DTYPES, Case, dequantized, exact_sums, forcing, random_int8

AWKWARD = [
    Case(0, 64, 32), Case(4, 64, 0), Case(3, 0, 40), Case(1, 1, 1), Case(1, 4096, 256),
    Case(5, 64, 51865), Case(33, 1001, 129), Case(200, 1004, 260), Case(70, 512, 96, input_pad=48),
    Case(70, 512, 96, input_pad=3), Case(70, 512, 96, input_offset=1),
    Case(17, 256, 64, input_offset=4), Case(64, 512, 96, input_offset=2), Case(1, 1001, 40),
    Case(300, 3420, 1001, zero_points=True), Case(2, MAX_ZERO_POINT_K, 3, zero_points=True),
    Case(70, 512, 96, output_pad=5, output_offset=1), Case(2, MAX_K, 3), Case(600, 384, 520),
]  # fmt: skip


def heuristic_plan(gpu, m, k, n):
    return Matmul(gpu, Call.dense(Problem(m, k, n))).heuristic(2**25, 1)[0]


def route(gpu, name, m, k, n):
    """A cache that sends gemm_dequant down one route."""
    if name == "cublaslt":
        return forcing(heuristic_plan(gpu, m, k, n), m, k, n)
    call = Call.dense(Problem(m, k, n, out_dtype="float32"))
    plans = [plan for plan in fused.hints(gpu, call) if plan.kernel == name]
    return forcing(plans[0], m, k, n) if plans else pytest.skip(f"{name} does not run here")


ROUTES = ["cublaslt", *fused.FAMILIES]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("case", AWKWARD, ids=lambda c: f"{c.m}x{c.k}x{c.n}")
def test_every_valid_input_is_right_with_and_without_a_cublaslt_row(gpu, case, dtype):
    case = replace(case, dtype=dtype)
    case.check()
    case.check(forcing(heuristic_plan(gpu, 64, 512, 512), max(1, case.m), case.k, case.n))


@pytest.mark.parametrize("seed", range(4))
def test_the_cublaslt_route_slices_a_large_output(gpu, monkeypatch, caplog, seed):
    caplog.set_level(logging.INFO, "lttune")
    monkeypatch.setattr(unfused, "MAX_SUMS_BYTES", 2**16)
    cache = forcing(heuristic_plan(gpu, 256, 256, 132), 700, 256, 132)
    Case(700, 256, 132, "float16", output_pad=4, seed=seed, zero_points=seed > 1).check(cache)
    assert not caplog.records


@pytest.fixture
def arrays(cupy):
    rng = np.random.default_rng(1)
    x, w = random_int8(rng, 8, 2048), random_int8(rng, 1024, 2048)
    scale = rng.uniform(1e-3, 2e-3, 1024).astype(np.float32)
    expected = dequantized(exact_sums(x, w), scale, None, None, "float32")
    return cupy.array(x), cupy.array(w), cupy.array(scale), expected


def test_the_result_is_bfloat16_unless_asked(arrays):
    x, w, scale, expected = arrays
    y = lttune.gemm_dequant(x, w, scale)
    assert y.dtype == DTYPES["bfloat16"]
    assert y.get().tobytes() == expected.astype(y.dtype).tobytes()


def test_scales_may_be_numbers_columns_or_strided(cupy, arrays):
    x, w, scale, expected = arrays
    strided = cupy.stack([scale, -scale], axis=1)[:, :1]
    y = lttune.gemm_dequant(x, w, strided, x_scale=0.5, out_dtype=cupy.float32)
    np.testing.assert_array_equal(y.get(), expected * np.float32(0.5))


def test_rows_may_repeat_or_descend(cupy, arrays):
    x, w, _, _ = arrays
    for view in (x[::-1], cupy.broadcast_to(x[3], x.shape)):
        np.testing.assert_array_equal(lttune.gemm(view, w).get(), exact_sums(view.get(), w.get()))


def test_wrong_arguments_are_named(cupy, arrays):
    x, w, scale, _ = arrays
    wide = cupy.zeros((1, MAX_K + 1), cupy.int8)
    for message, changes in {
        "x must be int8": {"x": x.astype(cupy.uint8)},
        "x must be a CuPy array": {"x": x.get()},
        "w must be a CuPy array": {"w": w.get()},
        r"w must be \[N, K\]": {"w": w[:, :64]},
        "w must be row-major": {"w": cupy.asfortranarray(w)},
        "x must have 2 dimensions": {"x": x[0]},
        "overflow int32": {"x": wide, "w": wide},
        "w_scale must be float32": {"w_scale": scale.astype(cupy.float16)},
        "w_scale must be a CuPy array": {"w_scale": None},
        "x_scale must hold 1 or 8": {"x_scale": scale},
        "bias must be float32 or bfloat16": {"bias": scale.astype(cupy.float16)},
        r"out must be \[8, 1024\]": {"out": cupy.empty((8, 8), cupy.float32)},
        "out must be float16": {"out": cupy.empty((8, 1024), cupy.float32), "out_dtype": "float16"},
        "out_dtype must be": {"out_dtype": "int8"},
        "cache must come from": {"cache": "cache.csv"},
    }.items():
        with pytest.raises(lttune.Error, match=message):
            lttune.gemm_dequant(**{"x": x, "w": w, "w_scale": scale, **changes})


@pytest.mark.parametrize(
    ("plan", "tuned_m", "reason"),
    [
        (LtPlan(9999), 8, "does not fit"),
        (KernelPlan.of("gone", a=1), 8, "does not fit"),
        (LtPlan(0), 3, "up to M=3"),
    ],
)
def test_a_row_that_cannot_serve_is_a_miss(arrays, caplog, plan, tuned_m, reason):
    x, w, scale, expected = arrays
    caplog.set_level(logging.INFO, "lttune")
    y = lttune.gemm_dequant(
        x, w, scale, out_dtype="float32", cache=forcing(plan, tuned_m, 2048, 1024)
    )
    np.testing.assert_array_equal(y.get(), expected)
    assert reason in caplog.text


def test_a_row_that_would_leave_sms_idle_is_a_miss(gpu):
    if (gpu.arch, gpu.sm_count) != (90, 132):
        pytest.skip("the waves are those of 132 SMs")
    plan = lttune.explain(2048, 4096, 4096).plan
    row, _ = forcing(plan, 2048, 4096, 4096)
    cache = Cache([row._replace(default_time_ms=row.time_ms)])
    assert lttune.explain(2000, 4096, 4096, cache=cache).cached
    choice = lttune.explain(1100, 4096, 4096, cache=cache)
    assert (choice.cached, choice.plan) == (False, lttune.explain(1100, 4096, 4096).plan)
    assert "would leave SMs idle" in choice.reason


def test_rows_of_another_gpu_warn_and_run_the_default(gpu, arrays):
    x, w, scale, expected = arrays
    entry, _ = route(gpu, "cublaslt", 8, 2048, 1024)
    foreign = Cache([entry._replace(origin=Origin(Source.MEASURED, "NVIDIA Other", "1.0.0"))])
    with pytest.warns(CacheWarning, match=f"NVIDIA Other.*{gpu.name}"):
        y = lttune.gemm_dequant(x, w, scale, out_dtype="float32", cache=foreign)
    np.testing.assert_array_equal(y.get(), expected)


@pytest.mark.parametrize("name", ROUTES)
def test_threads_on_their_own_streams(gpu, cupy, arrays, name):
    x, w, scale, expected = arrays
    cache = route(gpu, name, 8, 2048, 1024)
    cupy.cuda.Device().synchronize()

    def work(shift):
        with cupy.cuda.Stream(non_blocking=True):
            mine = cupy.roll(x, shift, axis=0)
            ys = [
                lttune.gemm_dequant(mine, w, scale, out_dtype="float32", cache=cache)
                for _ in range(30)
            ]
            return all((y.get() == np.roll(expected, shift, axis=0)).all() for y in ys)

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(4)))


@pytest.mark.parametrize("name", ROUTES)
def test_a_first_call_can_be_captured_in_a_cupy_graph(gpu, cupy, arrays, name):
    x, w, scale, expected = arrays
    cache, later_x = route(gpu, name, 8, 2048, 1024), cupy.zeros_like(x)
    y = cupy.zeros(expected.shape, cupy.float32)
    with cupy.cuda.Stream() as stream:
        stream.begin_capture()
        lttune.gemm_dequant(later_x, w, scale, out=y, cache=cache)
        graph = stream.end_capture()
        later_x[...] = x
        bystander = cupy.zeros(expected.shape, cupy.int32)
        graph.launch()
        np.testing.assert_array_equal(y.get(), expected)
        assert not bystander.get().any()


@pytest.mark.parametrize("name", ROUTES)
def test_pytorch_tensors_streams_and_graphs(gpu, torch, arrays, name):
    x, w, scale, expected = (
        torch.tensor(a.get() if hasattr(a, "get") else a).cuda() for a in arrays
    )
    cache, graph = route(gpu, name, 8, 2048, 1024), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = lttune.gemm_dequant(x, w, scale, out_dtype=torch.float16, cache=cache)
    graph.replay()
    assert torch.equal(y, expected.half())
    with ThreadPoolExecutor(1) as pool:  # A new thread has no current context.
        y = pool.submit(lttune.gemm_dequant, x, w, scale, cache=cache).result()
    assert torch.equal(y, expected.bfloat16())
    with pytest.raises(lttune.Error, match="w must be on a GPU"):
        lttune.gemm(x, w.cpu())


LATE_WRITER = r"""
extern "C" __global__ void copy_late(const int* from, int* to, int count) {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
  for (long long start = clock64(); clock64() - start < 400000;) {}
  for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x)
    to[i] = from[i];
}"""


@pytest.mark.parametrize("name", ROUTES)
@pytest.mark.parametrize(
    ("written", "constant_weights"),
    [
        *((name, False) for name in ("x", "w", "w_scale", "x_scale", "bias")),
        ("x", True),
        ("w_scale", True),
    ],
)
def test_inputs_written_by_the_kernel_just_before(
    gpu, cupy, arrays, name, written, constant_weights
):
    """The writer lets its successor start at once, and writes only 200 us later."""
    x, w, scale, _ = arrays
    inputs = {"x": x, "w": w, "w_scale": scale, "x_scale": scale[:8].copy(), "bias": scale * 9}
    expected = dequantized(
        exact_sums(x.get(), w.get()), *(a.get() for a in list(inputs.values())[2:]), "float32"
    )
    source, inputs[written] = inputs[written], cupy.zeros_like(inputs[written])
    options = {
        "out": cupy.empty(expected.shape, cupy.float32),
        "constant_weights": constant_weights,
        "cache": route(gpu, name, 8, 2048, 1024),
    }
    copy_late = cupy.RawKernel(LATE_WRITER, "copy_late")
    with cupy.cuda.Stream():
        lttune.gemm_dequant(**inputs, **options)
        cupy.cuda.Device().synchronize()
        copy_late((8,), (128,), (source, inputs[written], np.int32(source.nbytes // 4)))
        np.testing.assert_array_equal(lttune.gemm_dequant(**inputs, **options).get(), expected)


@pytest.mark.parametrize("m", [1, 40, 600])
def test_a_chain_that_starts_early_has_the_bits_of_one_that_waits(torch, m):
    (up, up_scale), (down, down_scale) = (
        lttune.quantize(torch.randn(n, 2048).cuda() / 45) for n in (4096, 2048)
    )
    x, norm = torch.randn(m, 2048).cuda().bfloat16(), torch.rand(2048).cuda().bfloat16()

    def chain(is_early):
        y, residual, early = x, x, {"constant_weights": is_early}
        for _ in range(8):
            values, scales, residual = lttune.norm_quantize(y, norm, residual=residual, **early)
            y = lttune.gemm_dequant(values, up, up_scale, x_scale=scales, gate="silu", **early)
            values, scales = lttune.quantize(y, **early)
            y = lttune.gemm_dequant(values, down, down_scale, x_scale=scales, **early)
        return y

    expected, graph = chain(False), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        found = chain(True)
    for _ in range(20):
        found.zero_()
        graph.replay()
        assert torch.equal(found, expected)
