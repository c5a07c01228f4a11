"""The short way of a repeated eager call launches what the general one does, or leaves it to it."""

import pytest

from lttune.runtime import caches
from tests.dry_gpu import DryGpu

torch = pytest.importorskip("torch")
from torch.utils._python_dispatch import TorchDispatchMode  # noqa: E402

from lttune.torch import convert, linear  # noqa: E402


@pytest.fixture
def run(monkeypatch):
    """Gives the launches of one call, whether it went the short way, and its result."""
    dry, general_calls, general = DryGpu(monkeypatch), [], linear.linear
    dry.use_cpu_tensors(monkeypatch, torch)
    monkeypatch.setattr(linear, "KIND", dry.kind)
    monkeypatch.setattr(linear, "linear", lambda *a: general_calls.append(a) or general(*a))

    def call(layer, x):
        dry.launches.clear()
        general_calls.clear()
        with monkeypatch.context() as patch:
            patch.setattr(torch.Tensor, "is_cpu", False, raising=False)
            patch.setattr(torch.Tensor, "is_cuda", True, raising=False)
            y = layer(x)
        assert dry.launches[1].fields.pop("out") == y.data_ptr()
        return list(dry.launches), not general_calls, y

    with torch.no_grad():
        yield call


def warmed(run, x, bias=True):
    layer = convert(torch.nn.Linear(64, 96, bias))
    assert [run(layer, x)[1] for _ in range(3)][::2] == [False, True]
    return layer


@pytest.mark.parametrize("bias", [False, True])
def test_it_launches_the_same_for_another_layer_and_another_x(run, bias):
    warmed(run, torch.ones(2, 3, 64), bias)
    other, x = convert(torch.nn.Linear(64, 96, bias)), torch.ones(2, 3, 64)
    (first, was_short, _), (second, is_short, y) = run(other, x), run(other, x)
    assert (was_short, is_short, y.shape) == (False, True, (2, 3, 96))
    assert first == second


@pytest.mark.parametrize(
    "x",
    [
        torch.ones(3, 2, 64),
        torch.ones(2, 3, 128)[..., :64],
        torch.ones(2 * 3 * 64 + 1)[1:].view(2, 3, 64),
        torch.ones(2, 3, 64, dtype=torch.float16),
    ],
    ids=["shape", "strides", "alignment", "dtype"],
)
def test_another_x_of_as_many_elements_goes_the_general_way(run, x):
    assert not run(warmed(run, torch.ones(2, 3, 64)), x)[1]


def test_a_new_bias_and_exchanged_weights_are_noticed(run):
    layer = warmed(run, x := torch.ones(4, 64))
    layer.bias.data = torch.ones(96)
    assert run(layer, x)[0][1].fields["bias.data"] == layer.bias.data_ptr()
    layer.bias.data = torch.ones(96, 2)[:, 0]
    assert run(layer, x)[0][1].fields["bias.stride"] == 2
    layer.weight.qdata.data = layer.weight.qdata.clone()
    assert run(layer, x)[0][1].fields["w"] == layer.weight.qdata.data_ptr()


def test_gradients_autocast_and_tracers_are_noticed(run):
    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, op, _, args=(), kwargs=None):
            seen.append(str(op))
            return op(*args, **kwargs or {})

    layer, seen = warmed(run, x := torch.ones(4, 64)), []
    with torch.enable_grad():
        assert run(layer, x)[2].requires_grad
    with torch.autocast("cpu", torch.bfloat16):
        assert run(layer, x)[2].dtype == torch.bfloat16
    assert [run(layer, x)[1] for _ in range(2)] == [False, True]
    with Watching():
        run(layer, x)
    assert "lttune.int8_linear.default" in seen
    assert [run(layer, x)[1] for _ in range(2)] == [False, True]
    with torch.device("cpu"):  # A mode of __torch_function__.
        assert not run(layer, x)[1]


def test_a_reload_forgets_it(run):
    layer = warmed(run, x := torch.ones(4, 64))
    caches.replace_rows({})
    assert not run(layer, x)[1]
