"""What lttune.torch does without a GPU. Skipped where PyTorch is not installed."""

import io

import pytest

import lttune

torch = pytest.importorskip("torch")
nn, Int8Linear, convert = torch.nn, lttune.torch.Int8Linear, lttune.torch.convert


def model():
    torch.manual_seed(0)
    shared = nn.Linear(8, 8)
    block = nn.ModuleDict({"up": nn.Linear(8, 16, bias=False), "a": shared, "b": shared})
    attention = nn.MultiheadAttention(8, 2)
    return nn.ModuleDict({"block": block, "attention": attention, "lm_head": nn.Linear(8, 5)})


def converted_names(root):
    return [name for name, layer in root.named_modules() if isinstance(layer, Int8Linear)]


@pytest.mark.parametrize(
    ("options", "names"),
    [
        ({}, ["block.up", "block.a"]),
        ({"head": True}, ["block.up", "block.a", "lm_head"]),
        ({"skip": ["up"]}, ["block.a"]),
        ({"skip": "block.up"}, ["block.a"]),
    ],
)
def test_convert_leaves_the_head_subclasses_and_skipped_layers(options, names):
    root = convert(model(), **options)
    assert converted_names(root) == names
    assert root.block.a is root.block.b


def test_weights_are_quantised_by_channel():
    linear = nn.Linear(3, 2)
    linear.weight.data = torch.tensor([[254.0, -3, 1], [0, 0, 0]])
    layer = convert(linear)
    assert layer.weight.tolist() == [[127, -2, 0], [0, 0, 0]]
    assert layer.weight_scale.tolist() == [2, 0]


def test_a_state_dict_round_trips_and_half_rounds_nothing():
    source, file = convert(model()), io.BytesIO()
    torch.save(source.state_dict(), file)
    target = convert(model()).half()
    for buffer in target.buffers():
        buffer.zero_()
    target.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    torch.testing.assert_close(
        dict(target.named_buffers()), dict(source.named_buffers()), rtol=0, atol=0
    )


def test_scales_may_be_one_value_or_a_column():
    weight = torch.ones(3, 4, dtype=torch.int8)
    assert Int8Linear(weight, 0.5).weight_scale.tolist() == [0.5] * 3
    assert Int8Linear(weight, torch.arange(3.0).half()[:, None]).weight_scale.tolist() == [0, 1, 2]
    with pytest.raises(lttune.Error, match="weight_scale must hold 1 or 3"):
        Int8Linear(weight, torch.ones(4))
    with pytest.raises(lttune.Error, match="weight must be an int8"):
        Int8Linear(weight.float(), 1)


def test_export_sees_one_operator_with_dynamic_sizes():
    layer, tokens = convert(nn.Linear(8, 16)), torch.export.Dim("tokens")
    program = torch.export.export(layer, (torch.ones(2, 5, 8),), dynamic_shapes=({1: tokens},))
    (node,) = program.graph.find_nodes(
        op="call_function", target=torch.ops.lttune.int8_linear.default
    )
    batch, length, channels = node.meta["val"].shape
    assert (batch, channels, type(length)) == (2, 16, torch.SymInt)


def test_misuse_says_what_to_do(tmp_path):
    with pytest.raises(lttune.Error, match="convert first"):
        lttune.torch.tune(model(), tmp_path / "cache.csv")
