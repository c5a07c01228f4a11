import pytest
import torch

import lttune
from lttune.torch import convert, load, save
from tests.torch.checkpoints.published import assert_same_state, changed_tensors, edit, publish
from tests.torch.models import error, logits, tiny, transformers


def group(online, folded, targets=("Linear",), ignore=("lm_head",), type="hadamard", **options):
    """As llm-compressor's QuIP makes them."""
    layers = {"targets": list(targets), "ignore": list(ignore)}
    order = (online, folded) if online == "input" else (folded, online)
    uses = [layers | {"location": at, "inverse": at == order[1]} for at in order]
    return {"type": type, "apply": uses, **options}


def inputs(**options):
    return group("input", "weight_input", **options)


def outputs(**options):
    return group("output", "weight_output", **options)


RANDOM = {"type": "random-hadamard"}
FOLDED = [
    {"targets": ["re:.*v_proj"], "location": "weight_output"},
    {"targets": ["re:.*o_proj"], "location": "weight_input", "inverse": True},
]
# Each leaves the float model's function as it was. The number is q_proj's rotation once loaded.
TRANSFORMS = {
    "blocks": ({"v": inputs(head_dim=8)}, 8),
    "whole rows": ({"v": inputs(ignore=["lm_head", "re:.*down_proj"])}, 64),
    "the head too": ({"v": inputs(head_dim=8, ignore=[])}, 8),
    "by name": ({"v": inputs(head_dim=32, targets=["model.layers.0.self_attn.q_proj"])}, 32),
    "permuted": ({"v": inputs(head_dim=8, randomize=True)}, 1024),
    "random": ({"v": inputs(**RANDOM)}, 1024),
    "both sides": ({"v": inputs(**RANDOM), "u": outputs(**RANDOM)}, 1024),
    "blocks on both sides": ({"v": inputs(head_dim=8), "u": outputs(head_dim=8)}, 1024),
    "folded": ({"r": {"type": "hadamard", "head_dim": 16, "apply": FOLDED}}, 0),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_a_rotated_checkpoint_runs_and_is_saved_again(tmp_path, name):
    transforms, rotation = TRANSFORMS[name]
    model = load(publish(tmp_path, transforms=transforms), fuse=True)
    assert model.model.layers[0].self_attn.q_proj.weight.rotation == rotation
    assert error(logits(model), logits(tiny("Qwen2ForCausalLM"))) < 0.03
    save(model, tmp_path)
    assert_same_state(load(tmp_path), model)


def test_narrow_blocks_keep_the_stored_values_and_need_no_stored_matrix(tmp_path):
    publish(tmp_path, "static asymmetric", transforms=TRANSFORMS["blocks"][0])
    with changed_tensors(tmp_path) as tensors:
        for key in [key for key in tensors if ".v_input." in key]:
            del tensors[key]
    weight = (model := load(tmp_path)).model.layers[0].mlp.up_proj.weight
    assert torch.equal(weight.qdata, tensors["model.layers.0.mlp.up_proj.weight"])
    assert weight.input_zero_point == -9
    assert error(logits(model), logits(tiny("Qwen2ForCausalLM"))) < 0.08


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        ("type", "random-matrix", "type='random-matrix'"),
        ("requires_grad", True, "requires_grad=True"),
        ("head_dim", 48, "lack the transform v_input for 64 channels"),
        ("randomize", True, "lack the transform v_input"),
        ("apply", [{"targets": ["Qwen2Attention"], "location": "k_cache"}], "location='k_cache'"),
        ("apply", [{"targets": ["Linear"], "location": "input"}] * 2, "two transforms"),
        ("apply", [{"targets": ["linear"], "location": "input"}], "finds no layer"),
        ("apply", [{"targets": ["Embedding"], "location": "output"}], "not on model.embed_tokens"),
    ],
)
def test_other_transforms_are_refused_by_name(tmp_path, field, value, message):
    publish(tmp_path, transforms=TRANSFORMS["blocks"][0])
    edit(tmp_path, f"quantization_config.transform_config.config_groups.v.{field}", value)
    with pytest.raises(lttune.Error, match=message):
        load(tmp_path)


def test_convert_refuses_a_model_whose_transforms_transformers_ignored(tmp_path):
    from_pretrained = transformers.AutoModelForCausalLM.from_pretrained
    publish(tmp_path / "inner", transforms=TRANSFORMS["blocks"][0])
    for model in from_pretrained(tmp_path / "inner"), from_pretrained(tmp_path, subfolder="inner"):
        with pytest.raises(lttune.Error, match=r"transform.*lttune\.torch\.load"):
            convert(model)
    folded = publish(tmp_path / "folded", transforms=TRANSFORMS["folded"][0])
    assert_same_state(convert(from_pretrained(folded)), load(folded))
