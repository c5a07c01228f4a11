"""The layers that are too small to gain stay in float."""

import copy
import logging
import pickle

import pytest
import torch
from torch import nn

import lttune
from lttune.torch import Int8Linear, convert, load, save
from tests.torch.models import LLAMA, error, int8_names, logits, tiny


class Block(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 32))


class OtherBlock(Block):
    pass


def with_ends(*blocks, outputs=8):
    return nn.Sequential(nn.Linear(8, 32), nn.Sequential(*blocks), nn.Linear(32, outputs))


def float_names(model):
    return [name for name, layer in model.named_modules() if type(layer) is nn.Linear]


@pytest.mark.parametrize(
    ("make", "left"),
    [
        (lambda: with_ends(Block(), Block()), ["0", "2"]),
        (lambda: with_ends(Block(), OtherBlock(), Block()), ["0", "2"]),
        (lambda: nn.Sequential(nn.Linear(8, 32), nn.ModuleList([Block()])), ["0"]),
        (lambda: with_ends(Block(), OtherBlock()), []),  # Nothing repeats.
        (lambda: with_ends(Block(), Block(), outputs=512), []),  # The ends are most of it.
        (lambda: nn.ModuleList([nn.Linear(32, 32), nn.Linear(32, 32), nn.Linear(32, 1)]), []),
        (lambda: nn.Sequential(nn.Linear(512, 1)), []),
    ],
)
def test_the_ends_stay_where_blocks_are_most_of_the_model(make, left):
    assert float_names(convert(make())) == left
    assert float_names(convert(convert(make()))) == left
    assert float_names(convert(convert(make()), small=True)) == []


def test_skipping_blocks_converts_no_end_in_their_place():
    assert int8_names(convert(with_ends(Block(), Block()), skip=["1.0", "1.1.0"])) == ["1.1.2"]


def test_head_and_small_each_convert_their_own():
    head, end = "cls.predictions.decoder", "cls.predictions.transform.dense"
    assert float_names(convert(tiny("BertForMaskedLM"), head=True)) == [end]
    assert float_names(convert(tiny("BertForMaskedLM"), small=True)) == [head]


def test_a_gate_with_one_output_stays_and_is_named(tmp_path, caplog):
    caplog.set_level(logging.INFO, "lttune")
    sizes = {"moe_intermediate_size": 48, "shared_expert_intermediate_size": 48, "num_experts": 4}
    model = convert(tiny("Qwen2MoeForCausalLM", LLAMA | sizes), rotate=False)
    gates = [f"model.layers.{index}.mlp.shared_expert_gate" for index in (0, 1)]
    assert float_names(model) == [*gates, "lm_head"]
    assert caplog.messages[-1].endswith("small=True: model.layers.*.mlp.shared_expert_gate")
    save(model, tmp_path)
    assert all(f'"{gate}"' in (tmp_path / "config.json").read_text() for gate in gates)
    assert torch.equal(logits(load(tmp_path)), logits(model))


def test_one_head_of_keys_in_a_wide_model_is_not_narrow():
    with torch.device("meta"):
        model = tiny(hidden_size=8192, head_dim=64, num_key_value_heads=1)
    assert float_names(convert(model, rotate=False)) == ["lm_head"]


@pytest.mark.parametrize(
    "again", [lambda model: model, copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))]
)
def test_a_small_layer_is_int8_once_a_state_dict_has_it_so(again, tmp_path):
    source, x = convert(with_ends(Block(), Block()), small=True), torch.randn(3, 8)
    first = convert(with_ends(Block(), Block()), cache=tmp_path / "cache.csv")
    model = again(first)
    model.load_state_dict(with_ends(Block(), Block()).state_dict())
    assert float_names(model) == ["0", "2"]
    model.load_state_dict(source.state_dict())
    assert torch.equal(model(x), source(x))
    assert model[0].cache == str(tmp_path / "cache.csv")
    assert isinstance(first[0], Int8Linear) == (first is model)


def test_a_part_of_the_model_follows_its_own_state_dict_and_a_skipped_layer_does_not():
    source = convert(tiny("BertForMaskedLM"), small=True)
    model = convert(tiny("BertForMaskedLM"))
    model.cls.load_state_dict(source.cls.state_dict())
    assert torch.equal(logits(model), logits(source))
    skipping = convert(tiny("BertForMaskedLM"), skip=["transform"])
    skipping.load_state_dict(source.state_dict())
    assert 0 < error(logits(skipping), logits(source)) < 0.02


def test_what_is_no_module_is_refused():
    with pytest.raises(lttune.Error, match=r"must be an nn\.Module, not a str"):
        convert("gpt2")
