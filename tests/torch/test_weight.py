"""An int8 weight is a float tensor to whoever reads or writes it."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional

import lttune
from lttune.torch import Int8Linear, convert
from tests.torch.models import error, in_scheme, logits, tiny, transformers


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
    "its last rows": lambda gate, x: x @ gate.weight.view(2, 4, 64).unbind()[1].T,
    "reshaped by a copy": lambda gate, x: x @ gate.weight.T.reshape(8, 64).T,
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


@pytest.mark.parametrize("read", ["with its bias", "transposed", "a row", "its dtype"])
def test_an_owner_stays_right_when_traced(read):
    model, x = convert(Owner(READS[read])), torch.randn(4, 64)
    assert torch.equal(torch.compile(model, fullgraph=True, backend="aot_eager")(x), model(x))
    assert torch.equal(torch.export.export(model, (x,)).module()(x), model(x))


def test_what_leaves_pytorch_is_floats():
    weight = convert(nn.Linear(64, 8)).weight
    floats = weight.dequantize()
    for copied in weight.contiguous(), weight.clone(), torch.tensor(weight.numpy()):
        assert type(copied) is torch.Tensor
        assert torch.equal(copied, floats)
    assert weight[1, 2].item() == floats[1, 2].item()
    assert torch.equal(copy.deepcopy(weight[2:5]), floats[2:5])


def add_to_data(weight):
    weight.data += 0.25


WRITES = [
    lambda weight: weight.div_(2),
    lambda weight: weight.data.mul_(2),
    add_to_data,
    lambda weight: weight.__setitem__(0, 0.25),
    lambda weight: weight.data.__setitem__(torch.tensor([1, 5]), 0),
    lambda weight: weight.T[3:40].zero_(),
    lambda weight: weight.chunk(2)[1].neg_(),
    lambda weight: weight[:4].copy_(weight[4:]),
    lambda weight: torch.mul(weight, weight, out=weight),
    lambda weight: torch._foreach_add_([weight], 0.25),
    lambda weight: nn.init.normal_(weight, generator=torch.Generator().manual_seed(0)),
]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("scheme", ["asymmetric", "rotated"])
@pytest.mark.parametrize("write", WRITES)
def test_a_write_is_never_lost(write, scheme, mode):
    linear, x = nn.Linear(70, 8, bias=False), torch.randn(3, 70)
    layer = in_scheme(convert(linear, rotate=scheme == "rotated"), scheme)
    with mode():
        write(linear.weight), write(layer.weight)
    assert error(layer(x), linear(x)) < 0.03


def test_rows_that_a_write_leaves_keep_their_bits():
    values = torch.randint(-128, 100, (8, 64), dtype=torch.int8)
    weight = Int8Linear(values.clone(), 0.1).weight
    weight[torch.tensor([2, 6])] = 1
    kept = [torch.equal(*rows) for rows in zip(weight.qdata, values, strict=True)]
    assert kept == [row not in (2, 6) for row in range(8)]


@pytest.mark.parametrize(
    "write",
    [
        lambda weight: weight.copy_(weight.qdata),
        lambda weight: setattr(weight, "data", weight.qdata),
        lambda weight: weight.t_(),
    ],
)
def test_a_write_that_cannot_be_right_is_refused(write):
    with pytest.raises(lttune.Error):
        write(convert(nn.Linear(64, 8)).weight)


def test_a_conv1d_still_shows_its_weight_transposed():
    model, x = nn.Sequential(transformers.Conv1D(64, 64)), torch.randn(3, 64)
    floats = model[0].weight
    layer = copy.deepcopy(convert(model))[0]
    assert isinstance(layer, Int8Linear) and isinstance(layer, transformers.Conv1D)
    assert error(layer.weight, floats) < 0.02
    layer.weight.data = floats.T
    assert error(layer(x), x @ floats.T) < 0.02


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
