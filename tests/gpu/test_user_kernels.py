import numpy as np
import pytest
from click.testing import CliRunner

import lttune
from lttune.cli import main
from tests.gpu.programs import run_python

SOURCE = r"""
extern "C" __global__ void scale(float* y, const float* x, float factor, long long count) {
  static_assert(FLAW != 1, "does not build");
  const long long i = blockIdx.x * blockDim.x + threadIdx.x;
  if (FLAW == 4) y += count << 30;
  if (i < count - (FLAW == 2)) y[i] = x[i] * factor + (FLAW == 3 && i == 77);
}"""
X = np.arange(1, 5001, dtype="float32")


def launch(params, y, x, factor, count):
    return None if params["BLOCK"] == 7 else (count // params["BLOCK"] + 1, params["BLOCK"])


def scale(source=SOURCE, **space):
    return lttune.Kernel(source, "scale", {"FLAW": [0], "BLOCK": [128]} | space, launch)


@pytest.fixture
def arguments(cupy):
    return cupy.zeros(len(X), "float32"), cupy.array(X), 3.0, len(X)


def test_only_right_variants_are_timed(arguments):
    kernel = scale(FLAW=[2, 1, 0, 3], BLOCK=[7, 32, 256, 2048])
    report = kernel.tune(
        *arguments, reference={0: 3 * X}, bytes_moved=8 * len(X), operations=len(X)
    )
    found = {(v.params["FLAW"], v.params["BLOCK"]): v for v in report.variants}
    assert len(found) == 12
    assert {key for key, v in found.items() if v.time_ms} == {(0, 32), (0, 256)}
    assert "does not build" in found[1, 32].failure
    assert found[2, 32].failure == found[3, 32].failure == "argument 0 differs from its reference"
    assert "cuLaunchKernelEx failed" in found[0, 2048].failure
    winner = report.variants[0]
    assert winner.gb_per_s == pytest.approx(8 * len(X) / winner.time_ms / 1e6)
    assert "GB/s" in str(report).splitlines()[0]


def test_the_winner_is_cached_under_its_source(torch, arguments, tmp_path, monkeypatch):
    path = tmp_path / "kernels.csv"
    with pytest.raises(lttune.Error, match="must be tuned first"):
        scale()(*arguments)
    scale().tune(*arguments, reference={0: 3.0 * X.astype("float64")}, path=path)
    assert "lttune scale: BLOCK=128" in CliRunner().invoke(main, ["show", str(path)]).stdout

    monkeypatch.setenv("LTTUNE_CACHE", str(path))
    x, graph = torch.rand(300).cuda(), torch.cuda.CUDAGraph()
    y = torch.zeros_like(x)
    with torch.cuda.graph(graph):
        scale()(y, x, np.float32(2), 300)
    graph.replay()
    assert torch.equal(y, 2 * x)
    for kernel, given in (scale(f"{SOURCE} // Edited."), x), (scale(), x.double()):
        with pytest.raises(lttune.Error, match="must be tuned first"):
            kernel(y, given, 2.0, 300)


def test_integers_must_be_equal(cupy):
    source = 'extern "C" __global__ void put(long long* y) { y[threadIdx.x] = (1ll << 60) + OFF; }'
    kernel = lttune.Kernel(source, "put", {"OFF": [1, 0]}, lambda *_: (1, (4, 1)))
    report = kernel.tune(cupy.zeros(4, "int64"), reference={0: cupy.full(4, 2**60)})
    assert [(v.params, bool(v.failure)) for v in report.variants] == [
        ({"OFF": 0}, False),
        ({"OFF": 1}, True),
    ]


def test_wrong_calls_are_named(arguments):
    y, x, *numbers = arguments
    for message, (given, reference) in {
        "no plan runs: argument 0 differs": (arguments, {0: X * np.nan}),
        "names argument 2": (arguments, {2: X}),
        r"must be \[5000\]": (arguments, {0: X[1:]}),
        "that very array": (arguments, {0: y}),
        "argument 1 must be contiguous": ((y, x[::2], *numbers), {0: X}),
        "argument 1 must be a number, or": ((y, X, *numbers), {0: X}),
        "argument 2, .* does not fit": ((y, x, np.float64(3), len(X)), {0: X}),
    }.items():
        with pytest.raises(lttune.Error, match=message):
            scale().tune(*given, reference=reference)


def test_a_variant_that_faults_is_named():
    script = (
        "import cupy; from tests.gpu.test_user_kernels import X, scale; x = cupy.array(X); "
        "scale(FLAW=[0, 4]).tune(x.copy(), x, 1.0, len(X), reference={0: X})"
    )
    assert "lttune scale: BLOCK=128 FLAW=4 faulted" in run_python("-c", script, status=1).stderr


def test_the_encoder_example():
    assert run_python("-m", "examples.encoder").stdout.count("GB/s") == 36
