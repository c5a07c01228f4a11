import copy
import functools
import pickle

import pytest
import torch
from torch import nn

from lttune.torch import convert, warm_up
from lttune.torch.fusion.table import TABLE
from tests.torch.models import FAMILIES, LLAMA, SIZES, error, logits, tiny

pytestmark = pytest.mark.filterwarnings("ignore:only", "ignore:glue=True")

# The N of each GEMM of a block, whether it has a norm, and its gate.
QKV, NORMED_QKV, OUT = (128, False, ""), (128, True, ""), (64, False, "")
LIKE_LLAMA = [NORMED_QKV, OUT, (176, True, "silu"), OUT]
LIKE_GEMMA = [NORMED_QKV, OUT, (176, True, "gelu_tanh"), OUT]
LIKE_OLMO = [QKV, OUT, (176, False, "silu"), OUT]
ENCODER = [(192, False, ""), OUT, (88, False, ""), OUT]
BLOCKS = {
    **dict.fromkeys(("Llama", "Mistral", "Ministral", "Qwen2", "Qwen3", "Phi3"), LIKE_LLAMA),
    **dict.fromkeys(("Granite", "SmolLM3"), LIKE_LLAMA),
    **dict.fromkeys(("Gemma", "Gemma2", "Gemma3"), LIKE_GEMMA),
    **dict.fromkeys(("Olmo2", "Olmo3"), LIKE_OLMO),
    **dict.fromkeys(("Mixtral", "Qwen3Moe", "Olmoe", "GraniteMoe"), (NORMED_QKV, OUT)),
    **dict.fromkeys(("Phimoe", "FlexOlmo"), (QKV, OUT)),
    "Qwen2Moe": [NORMED_QKV, OUT, (176, False, "silu"), OUT],
    "Llama4": [QKV, OUT, (176, False, "silu"), OUT],
    **dict.fromkeys(("OPT", "Bert", "Roberta", "XLMRoberta", "DistilBert", "ViT"), ENCODER),
}


def one_block(family):
    sizes = LLAMA | {"head_dim": 16, "num_experts_per_tok": 2, "num_local_experts": 2}
    sizes |= {"num_experts": 2, "moe_intermediate_size": 32, "shared_expert_intermediate_size": 88}
    if BLOCKS[family] is ENCODER:
        sizes = SIZES | dict.fromkeys(("intermediate_size", "ffn_dim", "hidden_dim"), 88)
        sizes |= {"image_size": 8, "patch_size": 2} if family == "ViT" else {"pad_token_id": 0}
    task = "ForMaskedLM" if "bert" in family.lower() else "ForCausalLM"
    task = "ForImageClassification" if family == "ViT" else task
    return with_norm_weights(tiny(family + task, sizes, num_hidden_layers=1))


def with_norm_weights(model):
    """They start as ones, which would hide their loss."""
    for name, weight in model.named_parameters():
        if "norm" in name:
            weight.add_(0.3 * torch.randn_like(weight))
    return model


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_computes_what_it_did(family):
    expected = logits(convert(with_norm_weights(tiny(family))))
    assert error(logits(convert(with_norm_weights(tiny(family)), glue=True)), expected) < 0.02


@pytest.mark.parametrize("family", BLOCKS)
def test_what_really_fuses(family, calls):
    def converted(**options):
        model = one_block(family)
        return convert(
            model, skip=[n for n, _ in model.named_modules() if n.endswith(".experts")], **options
        )

    expected, block = logits(converted()), list(BLOCKS[family])
    calls.clear()
    model = converted(glue=True)
    assert error(logits(model), expected) < 0.02
    assert calls[: len(block)] == block
    calls.clear()
    warm_up(model, [3])
    assert set(calls) >= set(block)
    if family != "Phi3":  # Its siblings are one layer already.
        calls.clear()
        assert torch.equal(logits(converted(fuse=True)), expected)
        assert calls[: len(block)] == [(n, False, "") for n, _, _ in block]


def test_every_family_of_the_table_is_tested():
    assert all(name.startswith(tuple(BLOCKS)) for name in TABLE)


def test_a_model_with_nothing_to_glue_says_so():
    with pytest.warns(match="glue=True found no layers of GPT2LMHeadModel .* run unfused"):
        convert(tiny("GPT2LMHeadModel"), glue=True)


def test_glue_can_follow_fuse(calls):
    logits(convert(convert(tiny(), fuse=True), glue=True))
    assert calls == 2 * LIKE_LLAMA


@pytest.mark.parametrize("family", ["Llama", "Gemma2"])
def test_a_norm_hands_on_its_real_floats(family, monkeypatch, calls):
    seen, found = [], []
    for glue in False, True:
        model = convert(one_block(family), glue=glue)
        attention = type(model.model.layers[0].self_attn)
        real = attention.forward
        monkeypatch.setattr(
            attention, "forward", lambda *a, f=real, **k: seen.append(k) or f(*a, **k)
        )
        calls.clear()
        logits(model)
        found.append(seen[-1]["hidden_states"])
        monkeypatch.setattr(attention, "forward", real)
    assert calls[0] == NORMED_QKV
    torch.testing.assert_close(*found)


@pytest.mark.parametrize("name", ["input_layernorm", "self_attn", "mlp"])
def test_a_hook_that_changes_the_norms_floats_in_place_is_obeyed(name):
    separate, glued = (convert(one_block("Llama"), glue=on) for on in (False, True))
    for model in separate, glued:
        module = model.model.layers[0].get_submodule(name)
        if name == "input_layernorm":
            module.register_forward_hook(lambda _, __, y: y.neg_())
        else:
            negate = lambda _, a, k: (a[0] if a else k["hidden_states"]).neg_() is None or None  # noqa: E731
            module.register_forward_pre_hook(negate, with_kwargs=True)
    assert error(logits(glued), logits(separate)) < 0.02


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("name", ["mlp", "mlp.act_fn", "post_attention_layernorm"])
def test_a_patched_class_is_obeyed(name, when, monkeypatch):
    floats, model = one_block("Llama"), one_block("Llama")
    kind = type(floats.model.layers[0].get_submodule(name))
    if when == "after":
        convert(model, glue=True)
    real = kind.forward
    monkeypatch.setattr(kind, "forward", functools.wraps(real)(lambda self, x: 9 * real(self, x)))
    assert (
        error(logits(model if when == "after" else convert(model, glue=True)), logits(floats))
        < 0.04
    )


def test_a_glued_model_has_the_float_models_gradient():
    floats = one_block("Llama")
    x, of_y = torch.randn(1, 5, 64, requires_grad=True), torch.randn(1, 5, 99)
    with torch.enable_grad():
        expected, found = (
            torch.autograd.grad(model(inputs_embeds=x).logits, x, of_y)[0]
            for model in (floats, convert(one_block("Llama"), glue=True))
        )
    assert error(found, expected) < 0.03


@pytest.mark.parametrize("name", ["post_attention_layernorm", "mlp", "mlp.act_fn", "mlp.up_proj"])
def test_a_hook_still_sees_floats(name):
    model, seen = convert(with_norm_weights(tiny()), glue=True), []
    expected = logits(model)
    model.model.layers[0].get_submodule(name).register_forward_hook(
        lambda _, x, y: seen.extend((*x, y))
    )
    assert error(logits(model), expected) < 0.02
    assert [type(each) for each in seen] == [torch.Tensor] * 2


def test_a_replaced_activation_runs():
    model, twin = convert(tiny(), glue=True), convert(tiny())
    for each in model, twin:
        each.model.layers[0].mlp.act_fn = nn.Tanh()
    assert error(logits(model), logits(twin)) < 0.02


def test_it_is_copied_pickled_and_compiled_whole(calls):
    model = convert(with_norm_weights(tiny()), glue=True)
    for twin in copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        assert torch.equal(logits(twin), logits(model))
    calls.clear()
    found = logits(torch.compile(model, fullgraph=True, backend="eager"))
    assert calls == 2 * LIKE_OLMO, "the compiler keeps the norms"
    assert error(found, logits(model)) < 0.02
