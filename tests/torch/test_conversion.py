import gc
import logging
import pickle
import weakref

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

import lttune
from lttune.torch import Int8Linear, convert
from tests.torch.models import FAMILIES, error, from_hub, int8_names, logits, tiny, transformers

SMALL_LAYERS = {
    "BertForMaskedLM": 1,  # Before the head.
    "DistilBertForSequenceClassification": 1,
    "FalconMambaForCausalLM": 1,  # Each block's dt_proj, whose K is 4.
    "MambaForCausalLM": 2,
}


def model():
    shared = nn.Linear(8, 8)
    block = nn.ModuleDict({"up": nn.Linear(8, 16, bias=False), "a": shared, "b": shared})
    blocks = nn.Sequential(*(nn.ModuleDict({"up": nn.Linear(8, 8)}) for _ in range(2)))
    parts = {"block": block, "blocks": blocks, "attention": nn.MultiheadAttention(2, 2)}
    return nn.ModuleDict(parts | {"lm_head": nn.Linear(8, 5)})


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("options", "names"),
    [
        ({}, "block.up block.a blocks.0.up blocks.1.up"),
        ({"head": True}, "block.up block.a blocks.0.up blocks.1.up lm_head"),
        ({"skip": ["up"]}, "block.a"),
        ({"skip": "block.up"}, "block.a blocks.0.up blocks.1.up"),
        ({"skip": ["block"]}, "blocks.0.up blocks.1.up"),
        ({"skip": ["1.up"]}, "block.up block.a blocks.0.up"),
        ({"skip": ["blocks.*.up"]}, "block.up block.a"),
        ({"skip": ["blocks.[1-3]", "lm_*"], "head": True}, "block.up block.a blocks.0.up"),
    ],
)
def test_the_head_and_what_skip_names_stay(options, names):
    root = convert(model(), **options)
    assert int8_names(root) == names.split()
    assert root.block.a is root.block.b


def test_a_mistake_in_skip_is_named():
    with pytest.warns(match="'blok' matches no part"):
        convert(model(), skip=["block", "blok"])
    with pytest.raises(lttune.Error, match="skip must hold names"):
        convert(model(), skip=[nn.Linear])


def test_the_share_is_logged_and_a_small_one_is_a_warning(caplog):
    caplog.set_level(logging.INFO, "lttune")
    convert(nn.Sequential(nn.Embedding(99, 8), nn.Linear(8, 24), nn.Linear(8, 8)), skip=["2"])
    assert caplog.messages == ["75% of the model's weights are int8, not counting embeddings"]
    with pytest.warns(match=r"only 15% .* cannot replace Mixtral"):
        convert(tiny("MixtralForCausalLM", hidden_act="relu"))


class OtherInit(nn.Linear):
    def reset_parameters(self):
        nn.init.normal_(self.weight)


class SpelledOut(nn.Linear):
    def forward(self, x):
        y = x @ self.weight.T
        return y if self.bias is None else y + self.bias


class Clamped(nn.Linear):
    def forward(self, x):
        return super().forward(x).clamp(max=1000)


class Residual(nn.Linear):
    def forward(self, x):
        return x + super().forward(x)


class WithMethod(nn.Linear):
    def backwards(self, y):
        return y @ self.weight


def patched(*sizes):
    linear = nn.Linear(*sizes)
    linear.forward = lambda x: 2 * nn.Linear.forward(linear, x)
    return linear


@pytest.mark.filterwarnings("ignore:only")
@pytest.mark.parametrize(
    ("make", "is_swapped"),
    [
        (OtherInit, True),
        (transformers.models.falcon.modeling_falcon.FalconLinear, True),
        (SpelledOut, False),
        (lambda *sizes: prune.l1_unstructured(nn.Linear(*sizes), "weight", 0.5), False),
        (lambda *sizes: nn.utils.spectral_norm(nn.Linear(*sizes)).eval(), False),
        (Clamped, False),
        (Residual, False),
        (WithMethod, False),
        (patched, False),
        (lambda *sizes: parametrizations.weight_norm(nn.Linear(*sizes)), False),
        (lambda _, n: nn.LazyLinear(n), False),
    ],
)
def test_a_layer_is_swapped_if_it_only_computes_a_linear(make, is_swapped):
    root, x = nn.Sequential(make(64, 64)), torch.randn(3, 64)
    linear = root[0]
    assert bool(int8_names(convert(root))) == is_swapped
    assert error(root(x), linear(x)) < 0.02


def test_hooks_carry_over_and_can_still_be_removed():
    root, x = nn.Sequential(nn.Linear(8, 8)), torch.randn(3, 8)
    hook, seen = root[0].register_forward_hook(lambda _, __, y: -y), []
    root[0].register_full_backward_hook(lambda *_: seen.append("backward"))
    with torch.enable_grad():
        (y := convert(root)(x.requires_grad_())).sum().backward()
    assert seen == ["backward"]
    hook.remove()
    assert torch.equal(root(x), -y)


@pytest.mark.filterwarnings("ignore:only")
@pytest.mark.parametrize(("rotate", "small"), [(False, True), (True, True), (True, False)])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_stays_right_and_takes_float_weights_later(family, rotate, small):
    floats, converted = tiny(family), convert(tiny(family), rotate=rotate, small=small)
    y = logits(converted)
    assert 0 < error(y, logits(floats)) < 0.04
    linears = [m for m in converted.modules() if isinstance(m, nn.Linear | transformers.Conv1D)]
    linears = [module for module in linears if not isinstance(module, Int8Linear)]
    left = 1 + (0 if small else SMALL_LAYERS.get(family, 0))  # One is the head.
    assert sum("Router" not in type(module).__name__ for module in linears) == left
    for name in int8_names(converted):
        converted.get_submodule(name).weight.zero_()
    converted.load_state_dict(floats.state_dict())
    assert torch.equal(logits(converted), y)


@pytest.mark.filterwarnings("ignore")
def test_offloaded_layers_stay_and_the_others_keep_accelerates_hooks(tmp_path):
    pytest.importorskip("accelerate")
    tiny().save_pretrained(tmp_path)
    parts = ["model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb", "lm_head"]
    places = dict.fromkeys(parts, "cpu") | {"model.layers.1": "disk"}
    spread = transformers.LlamaForCausalLM.from_pretrained(tmp_path, device_map=places)
    expected = convert(tiny(), skip=["layers.1"])
    assert torch.equal(logits(convert(spread, fuse=True)), logits(expected))
    assert hasattr(spread.model.layers[0].mlp.up_proj, "_hf_hook")


def test_a_model_pickles_and_is_freed_without_the_garbage_collector():
    converted = convert(tiny(), fuse=True)
    assert torch.equal(logits(pickle.loads(pickle.dumps(converted))), logits(converted))
    weight = weakref.ref(converted.model.layers[0].mlp.up_proj.weight.qdata)
    gc.collect()
    gc.disable()
    try:
        del converted
        assert weight() is None
    finally:
        gc.enable()


TEXT = "The harbour was quiet that morning, and the boats lay still on the grey water of the bay."


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "name", "layers", "most_kl"),
    [
        ("AutoModelForCausalLM", "openai-community/gpt2", 48, 0.003),
        ("AutoModelForMaskedLM", "google-bert/bert-base-uncased", 72, 0.01),
        ("AutoModelForCausalLM", "HuggingFaceTB/SmolLM2-135M-Instruct", 210, 0.01),
    ],
)
def test_real_weights_stay_near_float32(kind, name, layers, most_kl):
    real, tokenizer = from_hub(kind, name)
    tokens = tokenizer(TEXT, return_tensors="pt").input_ids
    expected = real(tokens).logits[0].log_softmax(-1)
    found = convert(real)(tokens).logits[0].log_softmax(-1)
    assert len(int8_names(real)) == layers
    assert nn.functional.kl_div(found, expected, reduction="batchmean", log_target=True) < most_kl
