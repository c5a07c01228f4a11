"""Modules that read the weight of a layer they own."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional

import lttune
from lttune.torch import convert
from tests.torch.models import error, logits, tiny

pytestmark = pytest.mark.filterwarnings("ignore:the model reads")


class Owner(nn.Module):
    def __init__(self, compute):
        super().__init__()
        self.gate, self.compute = nn.Linear(64, 8), compute

    def forward(self, x):
        return self.compute(self.gate, x)


READS = {
    "as floats": lambda gate, x: functional.linear(x.float(), gate.weight.float()),
    "with its bias": lambda gate, x: functional.linear(x, weight=gate.weight, bias=gate.bias),
    "transposed": lambda gate, x: x @ gate.weight.data.T,
    "in a list": lambda gate, x: x @ torch.cat([each.weight for each in (gate, gate)]).t(),
    "a row": lambda gate, x: x * gate.weight[3],
    "its dtype": lambda gate, x: gate(x.to(gate.weight.dtype)),
}


@pytest.mark.parametrize("rotate", [False, True])
@pytest.mark.parametrize("read", READS)
def test_an_owner_stays_right(read, rotate):
    model, x = nn.Sequential(Owner(READS[read])), torch.randn(4, 64)
    converted = convert(copy.deepcopy(model), rotate=rotate)
    assert error(converted(x), model(x)) < 0.02
    with torch.inference_mode():
        assert error(converted.bfloat16()(x.bfloat16()), model(x)) < 0.03


@pytest.mark.parametrize("read", ["with its bias", "its dtype"])
def test_an_owner_stays_right_when_traced(read):
    model, x = convert(Owner(READS[read])), torch.randn(4, 64)
    assert torch.equal(torch.compile(model, fullgraph=True, backend="eager")(x), model(x))
    assert torch.equal(torch.export.export(model, (x,)).module()(x), model(x))


def test_only_computing_the_floats_warns_and_says_how_to_avoid_it(recwarn):
    model = nn.ModuleDict({"blocks": nn.Sequential(Owner(READS["its dtype"]))})
    convert(model).blocks(torch.randn(4, 64))
    assert not recwarn
    model.blocks[0].compute = READS["a row"]
    with pytest.warns(match=r"slow; pass skip=\['blocks\.\*\.gate'\]"):
        model.blocks(torch.randn(4, 64))


@pytest.mark.parametrize(
    "write",
    [
        lambda gate, _: gate.weight.div_(2),
        lambda gate, _: gate.weight.data.mul_(2),
        lambda gate, _: gate.weight.__setitem__(0, 1),
        lambda gate, _: nn.init.normal_(gate.weight),
    ],
)
def test_an_owner_that_writes_fails_with_the_layers_name(write):
    with pytest.raises(lttune.Error, match=r"changes 0\.gate\.weight.*skip"):
        convert(nn.Sequential(Owner(write)))(None)


def test_other_code_reads_int8():
    model = convert(Owner(lambda gate, x: x @ (gate.weight * gate.weight_scale[:, None]).T))
    weight, x = model.gate.weight, torch.randn(4, 64)
    assert (type(weight), weight.dtype) == (torch.Tensor, torch.int8)
    assert model.get_buffer("gate.weight") is weight
    expected = x @ (weight * model.gate.weight_scale[:, None]).T
    assert torch.equal(model(x), expected)
    assert torch.equal(torch.compile(model, backend="eager")(x), expected)


@pytest.mark.filterwarnings("ignore:only")
def test_pytorchs_encoder_leaves_its_float_fast_path(gemms):
    layer = nn.TransformerEncoderLayer(64, 4, 128, batch_first=True)
    model, x = nn.TransformerEncoder(layer, 1).eval(), torch.randn(2, 5, 64)
    padding = torch.zeros(2, 5, dtype=torch.bool)
    expected = model(x)
    assert error(convert(model)(x, src_key_padding_mask=padding), expected) < 0.01
    assert gemms == [(64, 128), (128, 64)]


def test_t5_still_runs_its_overflowing_layer_in_float32(tmp_path):
    model = tiny("T5ForConditionalGeneration").half()
    feed_forward = model.encoder.block[0].layer[1].DenseReluDense
    feed_forward.wo.float().weight.mul_(1e5)
    expected = logits(model)
    assert error(logits(convert(model)), expected) < 0.05
    model.save_pretrained(tmp_path)
    assert error(logits(lttune.torch.load(tmp_path)), expected) < 0.05
