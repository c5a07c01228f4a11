import copy
import io
import pickle
import weakref

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.utils import prune

import lttune
from lttune.core.scheme import MAX_ZERO_POINT_K
from lttune.torch import Int8Linear, convert
from tests.torch.models import SCHEMES, error, in_scheme


def layer_of(scheme, k=70):
    rotate = SCHEMES[scheme].get("rotate", False)
    return in_scheme(Int8Linear.from_linear(nn.Linear(k, 24), rotate=rotate), scheme)


def test_weights_are_quantised_by_channel():
    linear = nn.Linear(3, 2)
    linear.weight.data = torch.tensor([[254.0, -3, 1], [0, 0, 0]])
    weight = convert(linear, rotate=False).weight
    assert (weight.qdata.tolist(), weight.scale.tolist()) == ([[127, -2, 0], [0, 0, 0]], [2, 0])
    assert weight.tolist() == [[254, -4, 0], [0, 0, 0]]


def test_which_rotation_each_way_in_gives():
    linear, values = nn.Linear(64, 8), torch.ones(8, 64, dtype=torch.int8)
    made = convert(linear), convert(linear, rotate=True), Int8Linear.from_linear(linear)
    given = Int8Linear(values, 1), Int8Linear(values, 1, rotate=True)
    assert [layer.weight.rotation for layer in (*made, *given)] == [1024, 1024, 1024, 0, 64]
    assert type(linear.weight) is nn.Parameter, "the float layer is left as it was"


def test_scales_may_be_one_value_or_a_column():
    weight = torch.ones(3, 4, dtype=torch.int8)
    assert Int8Linear(weight, 0.5).weight.scale.tolist() == [0.5] * 3
    assert Int8Linear(weight, torch.arange(3.0).half()[:, None]).weight.scale.tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"weight_scale": torch.ones(4)}, "weight_scale must hold 1 or 3"),
        ({"weight": torch.ones(3, 4)}, "weight must be an int8"),
        ({"bias": torch.ones(4)}, "bias must hold 1 or 3"),
        ({"input_scale": torch.ones(3)}, "input_scale must hold 1 value"),
        ({"input_scale": 0}, "positive and finite"),
        ({"input_scale": 1, "input_zero_point": 128}, "from -128 to 127"),
        ({"input_scale": 1, "asymmetric": True}, "needs input_zero_point"),
        ({"input_zero_point": 1}, "needs input_scale"),
        ({"rotate": 100}, "rotate must be True, False or one of 8, "),
    ],
)
def test_wrong_terms_are_refused(changes, message):
    with pytest.raises(lttune.Error, match=message):
        Int8Linear(**{"weight": torch.ones(3, 4, dtype=torch.int8), "weight_scale": 1} | changes)


def test_the_longest_asymmetric_sum_is_exact_and_a_longer_one_refused():
    weight = torch.full((1, MAX_ZERO_POINT_K + 1), -128, dtype=torch.int8)
    layer = Int8Linear(weight[:, 1:], 1, input_scale=1, input_zero_point=-128)
    exact = torch.tensor([-128 * 255 * MAX_ZERO_POINT_K]).float()
    assert torch.equal(layer(torch.full((MAX_ZERO_POINT_K,), 255.0)), exact)
    with pytest.raises(lttune.Error, match="at most 65793, not 65794"):
        Int8Linear(weight, 1, asymmetric=True)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_each_scheme_is_near_the_float_layer_and_unlike_the_others(scheme):
    x, outputs = torch.randn(2, 5, 70), {}
    for each in SCHEMES:
        torch.manual_seed(1)
        outputs[each] = layer_of(each)(x)
    torch.manual_seed(1)
    assert error(outputs[scheme], nn.Linear(70, 24)(x)) < 0.03
    assert [each for each in SCHEMES if torch.equal(outputs[each], outputs[scheme])] == [scheme]


def test_a_wider_rotation_tames_an_outlier_better():
    linear, x = nn.Linear(1024, 64), torch.randn(9, 1024)
    x[:, 3], linear.weight[:, 3] = 300, 0
    plain, narrow, wide = (error(convert(linear, rotate=r)(x), linear(x)) for r in (0, 64, None))
    assert wide < 0.7 * narrow < 0.3 * plain


def reloaded(layer, **options):
    """Into a layer of another scheme."""
    blank, file = convert(nn.Linear(70, 24), rotate=8), io.BytesIO()
    torch.save(layer.state_dict(), file)
    blank = blank.to("meta") if options else blank
    blank.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True), **options)
    return blank


def refilled(layer):
    blank = copy.deepcopy(layer).to("meta").to_empty(device="cpu")
    blank.load_state_dict(layer.state_dict())
    return blank


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize(
    "change",
    [
        lambda layer: layer.half(),
        lambda layer: layer.type(torch.bfloat16),
        lambda layer: layer._apply(torch.clone),  # What moving to another device does.
        lambda layer: layer.share_memory(),
        lambda layer: pickle.loads(pickle.dumps(layer)),
        copy.deepcopy,
        reloaded,
        lambda layer: reloaded(layer, assign=True),
        refilled,
    ],
)
def test_a_layer_stays_padded_and_keeps_its_bits(scheme, change):
    layer, x = layer_of(scheme), torch.randn(3, 70)
    layer.bias.copy_(layer.bias.bfloat16())  # A cast rounds it, as it does nn.Linear's.
    y, layer = layer(x), change(layer)
    assert (layer.weight.qdata.shape, layer.weight.qdata.stride()) == ((24, 70), (80, 1))
    assert torch.equal(layer(x), y)
    assert [name for name, _ in layer.named_parameters()] == ["weight", "bias"]


def test_it_is_a_linear_with_float_parameters():
    layer = convert(nn.Linear(70, 24)).half()
    assert isinstance(layer, nn.Linear)
    assert [(p.dtype, p.shape, p.requires_grad) for p in layer.parameters()] == [
        (torch.float16, (24, 70), False),
        (torch.float16, (24,), True),
    ]
    assert all(isinstance(parameter, nn.Parameter) for parameter in layer.parameters())


def test_a_float_layer_loads_its_state_dict():
    layer, linear, x = convert(nn.Linear(70, 24)), nn.Linear(70, 24), torch.randn(3, 70)
    linear.load_state_dict(layer.state_dict())
    assert type(linear.weight) is nn.Parameter
    assert error(linear(x), layer(x)) < 0.02


@pytest.mark.parametrize("rotate", [False, True])
@pytest.mark.parametrize(
    "give",
    [
        lambda layer, linear: layer.load_state_dict(linear.state_dict()),
        lambda layer, linear: layer.load_state_dict(linear.state_dict(), assign=True),
        lambda layer, linear: setattr(layer, "weight", linear.weight),
        lambda layer, linear: setattr(layer.weight, "data", linear.weight.data),
        lambda layer, linear: layer.weight.copy_(linear.weight),
    ],
)
def test_floats_are_quantised_however_they_arrive(rotate, give):
    linear, layer = nn.Linear(70, 24, bias=False), convert(nn.Linear(70, 24, False), rotate=rotate)
    give(layer, linear)
    x = torch.randn(3, 70)
    assert torch.equal(layer(x), convert(linear, rotate=rotate)(x))


@pytest.mark.parametrize("dtype", [torch.int8, torch.float32])
def test_a_state_dict_of_values_and_scales_loads_even_if_it_was_cast(dtype):
    source, layer, x = layer_of("dynamic"), layer_of("rotated"), torch.randn(3, 70)
    state = {"weight": source.weight.qdata.to(dtype), "bias": source.bias}
    layer.load_state_dict(state | {"weight_scale": source.weight.scale})
    assert torch.equal(layer(x), source(x))


def test_int8_without_its_scales_is_refused():
    layer = layer_of("dynamic")
    with pytest.raises(lttune.Error, match=r"cannot load weight: .* has no weight_scale"):
        layer.load_state_dict({"weight": layer.weight.qdata}, strict=False)


@pytest.mark.parametrize("has_bias", [False, True])
def test_autocast_decides_the_dtype(has_bias):
    layer, x = convert(nn.Linear(64, 8, has_bias).half()), torch.randn(2, 64)
    with torch.autocast("cpu", torch.bfloat16):
        y = layer(x)
    assert y.dtype == torch.bfloat16
    assert torch.equal(y, layer(x.bfloat16()))


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("scheme", ["dynamic", "rotated", "static asymmetric"])
def test_the_gradients_are_those_of_the_dequantised_layer(scheme, compiled):
    layer, linear = layer_of(scheme).requires_grad_(False), nn.Linear(70, 24)
    linear.load_state_dict(layer.state_dict())
    x, of_y = torch.randn(2, 3, 70, requires_grad=True), torch.randn(2, 3, 24)
    layer.bias.requires_grad_()
    run = torch.compile(layer, fullgraph=True, backend="aot_eager") if compiled else layer
    with torch.enable_grad():
        found = torch.autograd.grad(y := run(x), (x, layer.bias), of_y)
        expected = torch.autograd.grad(linear(x), (x, linear.bias), of_y)
    torch.testing.assert_close(found, expected)
    assert torch.equal(y, layer(x))


def test_a_weight_that_is_trained_gets_its_gradient():
    layer, x = convert(nn.Linear(64, 8)).requires_grad_(), torch.randn(3, 64)
    with torch.enable_grad():
        layer(x).sum().backward()
    torch.testing.assert_close(layer.weight.grad, x.sum(0).expand(8, 64))


def test_lent_floats_and_computed_weights_run_in_floats():
    layer, x, floats = convert(nn.Linear(64, 8, False)), torch.randn(3, 64), torch.randn(8, 64)
    assert torch.equal(torch.func.functional_call(layer, {"weight": floats}, x), x @ floats.T)
    expected = x @ (layer.weight * (floats > 0)).T
    assert torch.equal(prune.custom_from_mask(layer, "weight", floats > 0)(x), expected)


def test_a_compiled_layer_sees_new_weights_and_can_still_be_moved():
    layer, x = convert(nn.Linear(64, 8)), torch.randn(3, 64)
    compiled, outputs = torch.compile(layer, fullgraph=True, backend="aot_eager"), []
    for change in (
        lambda: None,
        lambda: layer.weight.mul_(2),
        lambda: setattr(layer.weight, "data", torch.randn(8, 64)),
        lambda: layer.load_state_dict(convert(nn.Linear(64, 8), rotate=False).state_dict()),
        lambda: layer._apply(torch.neg),
    ):
        change()
        outputs.append(compiled(x))
        assert torch.equal(outputs[-1], layer(x))
    assert len({float(y.sum()) for y in outputs}) == 5


@pytest.mark.parametrize("scheme", ["dynamic", "static asymmetric"])
def test_export_sees_one_operator_with_dynamic_sizes(scheme):
    layer, tokens = layer_of(scheme), torch.export.Dim("tokens")
    program = torch.export.export(layer, (torch.ones(2, 5, 70),), dynamic_shapes=({1: tokens},))
    (node,) = program.graph.find_nodes(
        op="call_function", target=torch.ops.lttune.int8_linear.default
    )
    batch, length, channels = node.meta["val"].shape
    assert (batch, channels, type(length)) == (2, 24, torch.SymInt)
    x = torch.randn(2, 3, 70)
    assert torch.equal(program.module()(x), layer(x))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "trace",
    [
        lambda model, x: torch.compile(model, fullgraph=True, backend="aot_eager"),
        lambda model, x: torch.export.export(model, (x,), strict=True).module(),
        lambda model, x: make_fx(model)(x),
        torch.jit.trace,
    ],
)
def test_a_traced_model_gives_the_same_bits(trace):
    model = convert(nn.Sequential(nn.Linear(9, 70), layer_of("static asymmetric")))
    example, x = torch.randn(2, 3, 9)
    assert torch.equal(trace(model, example)(x), model(x))


@pytest.mark.filterwarnings("ignore")
def test_tracers_also_work_with_gradients_on():
    model = convert(nn.Sequential(nn.Linear(64, 70), nn.ReLU(), nn.Linear(70, 8, bias=False)))
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    with torch.enable_grad():
        for number, tokens in enumerate((3, 40)):
            x = torch.randn(2, tokens, 64)
            with torch.compiler.set_stance("fail_on_recompile" if number else "default"):
                assert torch.equal(compiled(x), model(x))
        assert torch.equal(torch.jit.trace(model, x)(-x), model(-x))


def test_a_move_that_changes_nothing_keeps_the_weight_and_sharing_reaches_its_values():
    layer = Int8Linear.from_linear(nn.Linear(32, 8).bfloat16())
    weight, scale = layer.weight, layer.weight.scale.clone()
    layer.to("cpu").bfloat16().type(torch.bfloat16).share_memory()
    assert layer.weight is weight
    assert (weight.qdata.dtype, torch.equal(weight.scale, scale)) == (torch.int8, True)
    assert all(tensor.is_shared() for tensor in (weight.qdata, weight.scale, layer.bias))


def test_a_move_sees_data_that_was_set_after_one_that_changed_nothing():
    layer = Int8Linear.from_linear(nn.Linear(32, 8, bias=False).bfloat16()).to("cpu")
    old_values = weakref.ref(layer.weight.qdata)
    layer.weight.data = torch.randn(8, 32)
    assert old_values() is None
    assert layer.bfloat16().weight.dtype == torch.bfloat16
