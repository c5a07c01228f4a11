import copy
import pickle

import pytest
import torch
from torch import nn

from lttune.torch import convert, warm_up
from lttune.torch.fusion import joining
from tests.torch.models import FAMILIES, error, logits, tiny

pytestmark = pytest.mark.filterwarnings("ignore:only", "ignore:the model reads", "ignore:glue=True")


@pytest.fixture
def glued(monkeypatch):
    """For each joined GEMM that runs: whether it has a norm, and its gate."""
    seen, real = [], joining.int8_linear
    monkeypatch.setattr(
        joining, "int8_linear", lambda *a: seen.append((a[-2] is not None, a[-3])) or real(*a)
    )
    return seen


def with_norm_weights(model):
    """They start as ones, which would hide their loss."""
    for name, weight in model.named_parameters():
        if "norm" in name:
            weight.add_(0.3 * torch.randn_like(weight))
    return model


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_computes_what_it_did(family):
    expected = logits(convert(with_norm_weights(tiny(family))))
    assert error(logits(convert(with_norm_weights(tiny(family)), glue=True)), expected) < 0.01


@pytest.mark.parametrize(
    ("family", "block"),
    [
        ("LlamaForCausalLM", [(True, ""), (True, "silu")]),
        ("Qwen3ForCausalLM", [(True, ""), (True, "silu")]),
        ("MixtralForCausalLM", [(True, "")]),
        # Its norms multiply by one more than their weight.
        ("Gemma2ForCausalLM", [(False, ""), (False, "gelu_tanh")]),
    ],
)
def test_what_moves_into_the_kernels(family, block, glued):
    logits(model := convert(tiny(family), glue=True))
    assert glued == 2 * block
    glued.clear()
    warm_up(model, [3])
    assert set(glued) >= set(block)


def test_a_model_with_nothing_to_glue_says_so():
    with pytest.warns(match="glue=True found no layers"):
        convert(tiny("GPT2LMHeadModel"), glue=True)


def test_fuse_alone_moves_nothing_and_glue_can_follow_it(glued):
    logits(model := convert(tiny(), fuse=True))
    assert set(glued) == {(False, "")}
    glued.clear()
    logits(convert(model, glue=True))
    assert set(glued) == {(True, ""), (True, "silu")}


@pytest.mark.parametrize("name", ["post_attention_layernorm", "mlp", "mlp.act_fn", "mlp.up_proj"])
def test_a_hook_still_sees_floats(name):
    model, seen = convert(with_norm_weights(tiny()), glue=True), []
    expected = logits(model)
    model.model.layers[0].get_submodule(name).register_forward_hook(
        lambda _, x, y: seen.extend((*x, y))
    )
    assert error(logits(model), expected) < 0.01
    assert [type(each) for each in seen] == [torch.Tensor] * 2


def test_a_replaced_activation_runs():
    model, twin = convert(tiny(), glue=True), convert(tiny())
    for each in model, twin:
        each.model.layers[0].mlp.act_fn = nn.Tanh()
    assert error(logits(model), logits(twin)) < 0.01


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.act = nn.Linear(16, 8), nn.Linear(16, 8), nn.SiLU()

    def forward(self, x):
        return self.act(self.gate(x)) * self.up(x)


class ReadsItsInput(Gated):
    def forward(self, x):
        return self.act(self.gate(x)) * self.up(x) + x.sum()


class Block(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.norm, self.inner = nn.RMSNorm(16, 1e-5), inner

    def forward(self, x):
        h = self.norm(x)
        h = self.inner(h)
        return h + x[:, :8]


class KeepsTheNorm(Block):
    def forward(self, x):
        h = self.norm(x)
        y = self.inner(h)
        return y + h[:, :8]


@pytest.mark.parametrize(
    ("outer", "inner", "has_norm"),
    [(Block, Gated, True), (Block, ReadsItsInput, False), (KeepsTheNorm, Gated, False)],
)
def test_a_norm_moves_only_if_nothing_else_reads_it(outer, inner, has_norm, glued):
    model, x = outer(inner()).requires_grad_(False), torch.randn(3, 16)
    expected = model(x)
    assert error(convert(model, glue=True)(x), expected) < 0.03
    assert glued == [(has_norm, "silu")]


def test_it_is_copied_pickled_and_compiled_whole():
    model = convert(with_norm_weights(tiny()), glue=True)
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    for twin in copy.deepcopy(model), pickle.loads(pickle.dumps(model)), compiled:
        assert torch.equal(logits(twin), logits(model))
