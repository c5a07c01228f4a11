import copy
import functools
import pickle

import pytest
import torch

from lttune.cache.lookup import Cache
from lttune.torch import convert, tune
from lttune.torch.layers.experts import Int8Experts
from lttune.tuning import api
from tests.torch.models import MIXTURES, error, logits, tiny


def experts_of(model):
    return model.model.layers[0].mlp.experts


def routed(tokens=9):
    torch.manual_seed(1)
    return torch.randn(tokens, 64), torch.rand(tokens, 4).topk(2).indices, torch.rand(tokens, 2)


@pytest.mark.parametrize("rotate", [False, True])
@pytest.mark.parametrize("activation", ["silu", "gelu", "gelu_pytorch_tanh"])
@pytest.mark.parametrize("family", MIXTURES)
def test_it_computes_what_the_float_experts_do(family, activation, rotate):
    model = tiny(family, hidden_act=activation, experts_implementation="eager")
    expected, layer = experts_of(model)(*routed()), experts_of(convert(model, rotate=rotate))
    assert isinstance(layer, Int8Experts)
    assert error(layer(*routed()), expected) < 0.03
    x, chosen, weights = routed()
    assert not layer(x, chosen + 4, weights).any(), "these name no expert"
    assert layer(*routed(0)).shape == (0, 64)


@pytest.mark.filterwarnings("ignore:only")
def test_experts_that_compute_something_else_stay():
    model = tiny(MIXTURES[0])
    experts_of(model)._apply_gate = lambda y: y.chunk(2, -1)[0]
    for each in model, tiny(MIXTURES[0], hidden_act="gelu_10"):
        assert not isinstance(experts_of(convert(each)), Int8Experts)


@pytest.mark.filterwarnings("ignore:only")
def test_a_subclass_or_a_patch_keeps_its_forward(monkeypatch):
    model = tiny(MIXTURES[0])
    kind = type(experts_of(model))
    experts_of(model).__class__ = type(
        "Scaled", (kind,), {"forward": lambda *a: 2 * kind.forward(*a)}
    )
    assert not isinstance(experts_of(convert(model)), Int8Experts)
    monkeypatch.setattr(kind, "forward", functools.wraps(kind.forward)(lambda _, x, *__: x))
    assert not isinstance(experts_of(convert(tiny(MIXTURES[0]))), Int8Experts)


@pytest.mark.parametrize("rotate", [False, True])
def test_float_experts_are_quantised_as_they_load_and_int8_ones_bring_their_rotation(rotate):
    stored = convert(tiny(MIXTURES[0]), skip=["experts"], rotate=rotate).state_dict()
    model, other = (convert(tiny(MIXTURES[0]), rotate=on) for on in (rotate, not rotate))
    expected = logits(model)
    experts_of(model).down_proj.zero_()
    model.load_state_dict(stored)
    other.load_state_dict(model.state_dict())
    assert torch.equal(logits(model), expected)
    assert torch.equal(logits(other), expected)


@pytest.mark.parametrize("compiled", [False, True])
def test_the_gradients_are_those_of_the_float_experts(compiled):
    model = tiny(MIXTURES[0], experts_implementation="eager")
    floats, layer = experts_of(model), experts_of(convert(model))
    floats.load_state_dict(layer.state_dict())
    (x, chosen, weights), of_y = routed(), torch.randn(9, 64)
    inputs = x.requires_grad_(), weights.requires_grad_()
    run = torch.compile(layer, fullgraph=True, backend="aot_eager") if compiled else layer
    with torch.enable_grad():
        found, expected = (
            torch.autograd.grad(f(x, chosen, weights), inputs, of_y) for f in (run, floats)
        )
    torch.testing.assert_close(found, expected)


def test_it_is_cast_copied_and_compiled():
    layer = experts_of(convert(tiny(MIXTURES[0])))
    expected = layer(*routed())
    for twin in (
        copy.deepcopy(layer).half(),
        pickle.loads(pickle.dumps(layer)),
        torch.compile(layer, fullgraph=True, backend="eager"),
    ):
        assert torch.equal(twin(*routed()), expected)


def test_tune_sees_a_row_for_each_choice(monkeypatch, tmp_path):
    model, tuned = convert(tiny(MIXTURES[1], num_experts_per_tok=2)), {}
    monkeypatch.setattr(
        api, "tune", lambda shapes, experts=None, **_: tuned.update({experts: shapes}) or Cache([])
    )
    tune(model, tmp_path / "cache.csv", m=[3])
    assert tuned[4] == [(6, 48, 64), (6, 64, 96)]
    assert experts_of(model).cache == str(tmp_path / "cache.csv")
