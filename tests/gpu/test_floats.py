"""bfloat16, float16 and fp8 through gemm and the tuner, against PyTorch in float64."""

import logging
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from click.testing import CliRunner

import lttune
from lttune.cache.entry import Settings
from lttune.cli import main
from lttune.core.dtypes import FP8
from lttune.core.problem import Problem
from lttune.kernels.plain import PLAIN
from lttune.tuning.backends.live import LiveBackend
from tests.gpu.cases import DTYPES, Padded

TYPES = [
    ("bfloat16", "bfloat16"), ("bfloat16", "float32"), ("float16", "float16"),
    (FP8, "bfloat16"), (FP8, "float16"), (FP8, "float32"),
]  # fmt: skip
SHAPES = [(0, 64, 32), (3, 0, 40), (1, 1, 1), (1, 1024, 256), (33, 1001, 129), (200, 512, 264)]


@pytest.fixture
def normal(torch):
    torch.manual_seed(0)
    return lambda dtype, *shape: torch.randn(shape, device="cuda").to(getattr(torch, dtype))


def assert_right(torch, y, x, w, w_scale=1, x_scale=1, bias=0):
    x_scale = x_scale.reshape(-1, 1) if torch.is_tensor(x_scale) else x_scale
    expected = x.double() @ w.double().T * w_scale * x_scale + bias
    slack = (2**-6 if x.itemsize == 1 else 2**-11) * x.shape[1] ** 0.5
    torch.testing.assert_close(y.double(), expected, rtol=torch.finfo(y.dtype).eps, atol=slack)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize(("dtype", "out_dtype"), TYPES)
def test_any_shape_stride_and_alignment(torch, normal, dtype, out_dtype, shape):
    m, k, n = shape
    for pad, offset in (0, 0), (16, 0), (3, 1):
        x, w = (normal(dtype, rows, k + pad)[:, offset : offset + k] for rows in (m, n))
        for terms in {}, {"bias": normal(out_dtype, n + 1)[offset : offset + n]}:
            whole = normal(out_dtype, m, n + pad).fill_(torch.nan)
            y = lttune.gemm(x, w, **terms, out=whole[:, offset : offset + n])
            assert_right(torch, y, x, w, **terms)
            assert whole.isnan().sum() == m * pad


@pytest.mark.parametrize("m", [1, 40])
def test_every_way_of_giving_scales_stays_on_cublaslt(gpu, torch, normal, caplog, m):
    caplog.set_level(logging.DEBUG, "lttune")
    x, w, bias = normal(FP8, m, 512), normal(FP8, 256, 512), normal("bfloat16", 256)

    def ways(count):
        values = torch.rand(2 * count + 2, device="cuda")
        return None, 0.25, values[0], values[1], values[:count], values[1 : 2 * count : 2]

    for w_scale in ways(256):
        for x_scale in ways(m):
            terms = {"w_scale": w_scale, "x_scale": x_scale, "bias": bias}
            terms = {name: term for name, term in terms.items() if term is not None}
            assert_right(torch, lttune.gemm(x, w, **terms), x, w, **terms)
    assert ("plain" in caplog.text) == (gpu.arch != 90)


def test_the_plain_kernel_reads_every_fp8_value(torch):
    x = torch.arange(256, dtype=torch.uint8, device="cuda").view(getattr(torch, FP8))[:, None]
    y = lttune.gemm(x, x[0x38:0x39], out_dtype="float32")
    torch.testing.assert_close(y, x.float(), rtol=0, atol=0, equal_nan=True)


def test_cupy_arrays(cupy):
    values = np.random.default_rng(0).integers(-4, 5, (2, 48, 64))
    x, w = (Padded(each.astype(DTYPES["bfloat16"])).array for each in values)
    y = lttune.gemm(x, w, out_dtype=cupy.float32)
    np.testing.assert_array_equal(y.get(), values[0] @ values[1].T)


def test_threads_and_graphs_keep_their_own_bias(torch, normal):
    x, w = normal("float16", 8, 256).zero_(), normal("float16", 128, 256)
    biases = normal("float16", 4, 128)
    torch.cuda.synchronize()

    def work(bias):
        with torch.cuda.stream(torch.cuda.Stream()):
            return bool(
                (torch.stack([lttune.gemm(x, w, bias=bias) for _ in range(200)]) == bias).all()
            )

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, biases))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        ys = [lttune.gemm(x[:3], w, bias=bias) for bias in biases]
    graph.replay()
    assert (torch.stack(ys) == biases[:, None]).all()


@pytest.mark.parametrize(("dtype", "scales"), [("bf16", "tensor"), ("fp8", "row")])
def test_tune_verify_replay_and_run(torch, normal, tmp_path, caplog, dtype, scales):
    path, trials, shapes = tmp_path / "c.csv", tmp_path / "t.csv", [(24, 2048, 512), (7, 1001, 259)]
    options = {"dtype": dtype, "bias": True, "scales": scales}
    cache = lttune.tune(shapes, path=path, trials=trials, **options)
    assert len(cache) == len(lttune.tune(shapes, replay=trials, **options)) == 2 + (dtype == "fp8")
    said = CliRunner().invoke(main, ["verify", str(path)], catch_exceptions=False).stdout
    assert all(line.startswith("slower") for line in said.splitlines())

    caplog.set_level(logging.DEBUG, "lttune")
    for entry in (entry for entry in cache if entry.role == "best"):
        assert getattr(entry.plan, "reduction", 0) in (0, 2)
        x, w = (normal(entry.problem.dtype, rows, entry.k) for rows in (entry.m, entry.n))
        terms = {"bias": normal("bfloat16", entry.n)}
        if scales == "row":
            terms["w_scale"], terms["x_scale"] = (torch.rand(len(a)).cuda() for a in (w, x))
        assert_right(torch, lttune.gemm(x, w, **terms, cache=cache), x, w, **terms)
        assert f"runs {entry.plan}, tuned at" in caplog.messages[-1]
        assert lttune.explain(*entry.problem[:3], op="gemm", cache=cache, **options).cached
        assert not lttune.explain(*entry.problem[:3], op="gemm", cache=cache, dtype=dtype).cached


@pytest.mark.parametrize(("dtype", "out_dtype"), TYPES)
def test_the_check_notices_nan_a_wrong_value_and_a_missing_bias(cupy, dtype, out_dtype):
    backend, problem = (
        LiveBackend(Settings()),
        Problem(70, 528, 144, "gemm", dtype, out_dtype, "bias"),
    )
    with backend.open(problem) as track:
        launch, bench = track.rig.launcher(track.space.hints[0]), backend.bench

        def spoiled(byte):
            def spoil(turn):
                launch(turn)
                address = bench.buffer("the output", 0) + 70 * 144 * 2 - 4
                cupy.cuda.runtime.memsetAsync(address, byte, 4, bench.stream.ptr)

            return spoil

        assert track.rig.writes_right_output(launch)
        assert track.is_right(PLAIN)
        for wrong in lambda _: None, spoiled(0xFF), spoiled(0x5B):
            assert not track.rig.writes_right_output(wrong)
        bench.zeros("the bias", 144 * np.dtype(DTYPES[out_dtype]).itemsize)
        assert not track.rig.writes_right_output(launch)


def test_wrong_arguments_are_named(torch, normal):
    x, w, scale = normal("float16", 8, 64), normal("float16", 32, 64), normal("float32", 32)
    for message, changes in {
        "w must be float16": {"w": w.bfloat16()},
        "x must be int8 or bfloat16": {"x": x.float()},
        "bias must be float16": {"bias": scale},
        "are for float8": {"w_scale": scale},
        "out_dtype must be float16 or float32": {"out_dtype": torch.bfloat16},
        "call gemm_dequant": {"x": x.char(), "w": w.char(), "w_scale": scale},
    }.items():
        with pytest.raises(lttune.Error, match=message):
            lttune.gemm(**{"x": x, "w": w, **changes})
