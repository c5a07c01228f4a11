"""Which calls are joined. Whatever the answer, the bits are those of the separate layers."""

import copy
import functools
import runpy

import pytest
import torch
from lttune.torch.fusion.owning import joins

from lttune.torch import convert

pytestmark = pytest.mark.filterwarnings("ignore:fuse=True found no")

PROGRAM = """
import functools, torch
from torch import nn

def negated(function):
    @functools.wraps(function)
    def wrapper(*arguments):
        return [-y for y in function(*arguments)]
    return wrapper

class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v = nn.Linear(20, 32), nn.Linear(20, 16, bias=False), nn.Linear(20, 16)
        self.act = nn.ReLU(inplace=True)

    def change(self, _):
        self.kept.add_(1)

    {decorator}
    def forward(self, x, other, flag=False):
        {body}
"""

CASES = [
    (1, "return self.q(x), self.k(x), self.v(x)"),
    (1, "v = self.v(x); q = self.q(x); return q, self.k(x), v"),
    (1, "return self.q(x).view(-1), self.k(x).view(3, -1), self.v(x).view(2, -1).transpose(0, 1)"),
    (1, "return [(self.act(self.k(x)) * self.v(x)).view(-1)]"),
    (1, "k = self.act(self.k(x)); k = torch.tanh(k); return k.view(-1), self.v(x).mul_(2)"),
    (2, "return self.q(x), self.k(other), self.v(other)"),
    (2, "return self.k(x), self.v(x), self.k(x).zero_()"),
    (2, "q = self.q(x)\nif not flag:\n    return q, self.k(x), self.v(x)"),
    (1, "if flag:\n    return self.k(x), self.v(x)\nreturn self.k(other), self.v(other)"),
    (2, "for y in x, other:\n    x = self.k(y) + self.v(y)\nreturn [x]"),
    # Something may change the input between the calls, or skip one of them.
    (2, "k = self.k(x); x = other; return k, self.v(x)"),
    (2, "k = self.k(x); x += 1; return k, self.v(x)"),
    (2, "k = self.k(x); x[0] = 1; return k, self.v(x)"),
    (2, "return self.k(x), x.data.add_(1), self.v(x)"),
    (2, "return self.k(x), self.act(x), self.v(x)"),
    (2, "return self.k(x), self.v(x := other)"),
    (2, "alias = x[0]; return self.k(x), self.act(alias), self.v(x)"),
    (2, "k = self.k(x); alias = x.view(-1); return k, self.act(alias), self.v(x)"),
    (2, "k = self.k(x); torch.add(k[..., :1], other, out=x); return k, self.v(x)"),
    (2, "self.kept = x; k = self.k(x); self.change(k); return k, self.v(x)"),
    (1, "return [self.k(x) if flag else self.v(x)]"),
]


def block(folder, body, decorator=""):
    path = folder / "block.py"
    path.write_text(PROGRAM.format(body=body.replace("\n", "\n        "), decorator=decorator))
    return runpy.run_path(path)["Block"]()


def outputs(model):
    return model(*torch.randn(2, 3, 2, 20, generator=torch.Generator().manual_seed(0)))


assert_same = functools.partial(torch.testing.assert_close, rtol=0, atol=0)


@pytest.mark.parametrize(("count", "body"), CASES)
def test_calls_join_only_where_their_input_is_sure_to_be_the_same(tmp_path, gemms, count, body):
    model = convert(block(tmp_path, body))
    expected = outputs(model)
    convert(model, fuse=True)
    for slices in False, True:  # As on the CPU, and as on a GPU.
        for join in joins(model):
            join.slices = slices
        gemms.clear()
        with torch.inference_mode():
            assert_same(outputs(model), expected)
        assert len(gemms) == count


@pytest.mark.parametrize("decorator", ["@negated", "@torch.no_grad()"])
def test_a_decorator_still_applies(tmp_path, gemms, decorator):
    model = convert(block(tmp_path, CASES[0][1], decorator))
    assert_same(outputs(convert(copy.deepcopy(model), fuse=True)), outputs(model))
    assert gemms == [(20, 64), (20, 32), (20, 16), (20, 16)]


@pytest.mark.parametrize("source", [None, "def (", PROGRAM.format(body=CASES[1][1], decorator="")])
def test_nothing_joins_if_the_source_is_gone_or_edited(tmp_path, source):
    model, path = block(tmp_path, CASES[0][1]), tmp_path / "block.py"
    path.write_text(source) if source else path.unlink()
    with pytest.warns(match="fuse=True found no layers"):
        assert not joins(convert(model, fuse=True))


def test_a_shared_layer_stays_apart(tmp_path, gemms):
    model = block(tmp_path, CASES[0][1])
    model.again = model.q
    outputs(convert(model, fuse=True))
    assert gemms == [(20, 32), (20, 32)]
    assert model.again is model.q
