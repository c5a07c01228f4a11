import copy
import io
import pickle

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

import lttune
from lttune.core.scheme import MAX_ZERO_POINT_K
from lttune.torch import Int8Linear, convert
from tests.torch.models import SCHEMES, error


def layer_of(scheme, k=70):
    source = Int8Linear.from_linear(nn.Linear(k, 24), rotate=scheme == "rotated")
    return Int8Linear(source.weight, source.weight_scale, source.bias, **SCHEMES[scheme])


def test_weights_are_quantised_by_channel():
    linear = nn.Linear(3, 2)
    linear.weight.data = torch.tensor([[254.0, -3, 1], [0, 0, 0]])
    layer = convert(linear)
    assert layer.weight.tolist() == [[127, -2, 0], [0, 0, 0]]
    assert layer.weight_scale.tolist() == [2, 0]


def test_scales_may_be_one_value_or_a_column():
    weight = torch.ones(3, 4, dtype=torch.int8)
    assert Int8Linear(weight, 0.5).weight_scale.tolist() == [0.5] * 3
    assert Int8Linear(weight, torch.arange(3.0).half()[:, None]).weight_scale.tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"weight_scale": torch.ones(4)}, "weight_scale must hold 1 or 3"),
        ({"weight": torch.ones(3, 4)}, "weight must be an int8"),
        ({"input_scale": torch.ones(3)}, "input_scale must hold 1 value"),
        ({"input_scale": 0}, "positive and finite"),
        ({"input_scale": 1, "input_zero_point": 128}, "from -128 to 127"),
        ({"input_scale": 1, "asymmetric": True}, "needs input_zero_point"),
        ({"input_zero_point": 1}, "needs input_scale"),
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


def test_rotation_tames_an_outlier():
    linear, x = nn.Linear(128, 64), torch.randn(9, 128)
    x[:, 3], linear.weight[:, 3] = 100, 0
    plain, rotated = (error(convert(linear, rotate=on)(x), linear(x)) for on in (False, True))
    assert rotated < 0.6 * plain


def reloaded(layer, **options):
    blank = copy.deepcopy(layer)
    for name, buffer in blank.named_buffers():
        buffer.fill_(64 if name == "rotation_block" else 1)
    blank = blank.to("meta") if options else blank
    file = io.BytesIO()
    torch.save(layer.state_dict(), file)
    blank.load_state_dict(torch.load(io.BytesIO(file.getvalue())), **options)
    return blank


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize(
    "change",
    [
        lambda layer: layer.half(),
        lambda layer: layer.type(torch.bfloat16),
        lambda layer: layer._apply(torch.clone),  # What moving to another device does.
        lambda layer: pickle.loads(pickle.dumps(layer)),
        copy.deepcopy,
        reloaded,
        lambda layer: reloaded(layer, assign=True),
    ],
)
def test_a_layer_stays_padded_and_keeps_its_bits(scheme, change):
    layer, x = layer_of(scheme), torch.randn(3, 70)
    y, tensors = layer(x), copy.deepcopy(dict(layer.named_buffers()))
    layer = change(layer)
    assert (layer.weight.shape, layer.weight.stride()) == ((24, 70), (80, 1))
    assert torch.equal(layer(x), y)
    torch.testing.assert_close(dict(layer.named_buffers()), tensors, rtol=0, atol=0)


def test_a_state_dict_is_plain():
    state = convert(nn.Linear(70, 24).half()).state_dict()
    assert {key: (value.dtype, value.shape, value.stride()) for key, value in state.items()} == {
        "weight": (torch.int8, (24, 70), (70, 1)),
        "weight_scale": (torch.float32, (24,), (1,)),
        "bias": (torch.float32, (24,), (1,)),
    }


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("rotate", [False, True])
def test_float_weights_are_quantised_as_they_load(rotate, assign):
    linear, layer = nn.Linear(70, 24).bfloat16(), convert(nn.Linear(70, 24), rotate=rotate)
    layer.load_state_dict(linear.state_dict(), assign=assign)
    expected = convert(linear, rotate=rotate).state_dict()
    torch.testing.assert_close(layer.state_dict(), expected, rtol=0, atol=0)


def test_float_weights_are_quantised_as_they_are_assigned():
    linear, layer = nn.Linear(70, 24), convert(nn.Linear(70, 24))
    layer.weight, layer.bias = linear.weight, linear.bias
    torch.testing.assert_close(layer.state_dict(), convert(linear).state_dict(), rtol=0, atol=0)


def test_int8_weights_that_were_cast_to_floats_keep_their_scales():
    source, layer = layer_of("dynamic"), layer_of("dynamic")
    layer.load_state_dict({key: value.float() for key, value in source.state_dict().items()})
    torch.testing.assert_close(layer.state_dict(), source.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("rotate", [False, True])
def test_rotated_and_unrotated_weights_do_not_mix(rotate):
    source, target = (
        convert(nn.Sequential(nn.Linear(64, 8)), rotate=on) for on in (rotate, not rotate)
    )
    with pytest.raises(lttune.Error, match=f"cannot load 0: its weights are for rotate={rotate}"):
        target.load_state_dict(source.state_dict(), strict=False)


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
