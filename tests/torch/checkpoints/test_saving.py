import contextlib
import copy
import json

import pytest
import torch

import lttune
from lttune.torch import convert, load, save
from tests.torch.checkpoints.published import edit, publish
from tests.torch.models import (
    FAMILIES,
    MIXTURES,
    SCHEMES,
    error,
    int8_names,
    logits,
    tiny,
    with_scheme,
)

safetensors = pytest.importorskip("safetensors.torch")
pytestmark = pytest.mark.filterwarnings("ignore:only", "ignore:the model reads")
OURS_ONLY = "GPT2LMHeadModel", "Llama4ForCausalLM"


def assert_reads_back(model, folder):
    assert torch.equal(logits(load(folder)), logits(model))
    assert error(logits(type(model).from_pretrained(folder)), logits(model)) < 0.03


def described(folder):
    return json.loads((folder / "config.json").read_bytes())["quantization_config"]


@pytest.mark.parametrize("family", sorted({*FAMILIES} - {*OURS_ONLY, *MIXTURES}))
def test_a_family_reads_back_here_and_in_transformers(tmp_path, family):
    model = convert(tiny(family))
    save(model, tmp_path)
    assert_reads_back(model, tmp_path)


@pytest.mark.parametrize("scheme", sorted({*SCHEMES} - {"rotated"}))
def test_a_scheme_reads_back_from_a_fused_model_in_shards(tmp_path, scheme):
    model = convert(with_scheme(tiny(), scheme), fuse=True)
    save(model, tmp_path, max_shard_size="20kB")
    assert_reads_back(model, tmp_path)


def test_mixed_schemes_skipped_layers_and_a_dead_channel_read_back(tmp_path):
    model = tiny()
    model.model.layers[1].self_attn.o_proj.weight[3] = 0
    with_scheme(model.model.layers[0], "static asymmetric")
    save(convert(model, skip=["1.mlp"]), tmp_path)
    assert len(described(tmp_path)["config_groups"]) == 2
    assert_reads_back(model, tmp_path)


def test_the_tensors_are_those_of_the_library(tmp_path):
    save(load(publish(tmp_path / "theirs", "static asymmetric")), tmp_path / "ours")
    files = (tmp_path / each / "model.safetensors" for each in ("ours", "theirs"))
    torch.testing.assert_close(*map(safetensors.load_file, files), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("family", "rotate"), [("LlamaForCausalLM", True), *((family, False) for family in OURS_ONLY)]
)
def test_others_refuse_what_the_format_cannot_say(tmp_path, family, rotate):
    model = convert(tiny(family), rotate=rotate)
    save(model, tmp_path)
    assert torch.equal(logits(load(tmp_path)), logits(model))
    with pytest.raises(ValueError, match="lttune-int"):
        type(model).from_pretrained(tmp_path)


def test_float_experts_and_routers_are_ignored_under_the_names_that_vllm_asks_for(tmp_path):
    from compressed_tensors.utils import match_name

    model = convert(tiny("MixtralForCausalLM"), skip=["experts"])
    save(model, tmp_path)
    assert torch.equal(logits(load(tmp_path)), logits(model))
    block, ignore = "model.layers.1.block_sparse_moe", described(tmp_path)["ignore"]
    for name in f"{block}.gate", f"{block}.experts.0.gate_proj", "lm_head":
        assert any(match_name(name, target) for target in ignore)
    assert not any(match_name(name, target) for name in int8_names(model) for target in ignore)


def test_transformers_reads_float_experts_in_its_own_layout(tmp_path):
    model = convert(tiny("MixtralForCausalLM"), skip=["experts"])
    save(model, tmp_path, save_original_format=False)
    assert_reads_back(model, tmp_path)


@pytest.mark.parametrize("rows", [slice(None), slice(1)], ids=["by channel", "by tensor"])
def test_int8_experts_lie_apart_as_published_ones_do(tmp_path, rows):
    model, path = convert(tiny("MixtralForCausalLM")), tmp_path / "model.safetensors"
    save(model, tmp_path)
    tensors, key = (
        safetensors.load(path.read_bytes()),
        "model.layers.1.block_sparse_moe.experts.2.w3",
    )
    assert (tensors[f"{key}.weight"].dtype, tensors[f"{key}.weight"].shape) == (
        torch.int8,
        (88, 64),
    )
    scale = tensors[f"{key}.weight_scale"][rows].expand(88, 1)
    safetensors.save_file(
        {
            k: t[rows] if ".w" in k and k.endswith("scale") and "experts" in k else t
            for k, t in tensors.items()
        },
        path,
    )
    assert torch.equal(load(tmp_path).model.layers[1].mlp.experts.gate_up_proj_scale[2, 88:], scale)


@pytest.mark.parametrize("family", MIXTURES)
def test_int8_experts_read_back_and_transformers_does_not_misread_them(tmp_path, family):
    save(model := convert(tiny(family)), tmp_path)
    assert torch.equal(logits(load(tmp_path)), logits(model))
    with contextlib.suppress(RuntimeError):  # Not every release can read them.
        assert_reads_back(model, tmp_path)


def test_a_loaded_mixture_is_saved_again(tmp_path):
    model = convert(tiny("Qwen3MoeForCausalLM"), skip=["0.mlp.experts"])
    save(model, tmp_path / "first")
    save(load(tmp_path / "first"), tmp_path / "second")
    assert torch.equal(logits(load(tmp_path / "second")), logits(model))


@pytest.mark.parametrize("rotate", [False, True])
def test_stacked_or_rotated_int8_experts_are_for_lttune_alone(tmp_path, rotate):
    model = convert(tiny("MixtralForCausalLM"), rotate=rotate)
    save(model, tmp_path, save_original_format=rotate)
    assert torch.equal(logits(load(tmp_path)), logits(model))
    with pytest.raises(ValueError, match="lttune-int"):
        type(model).from_pretrained(tmp_path)


def test_experts_that_are_not_as_described_are_refused(tmp_path):
    save(convert(tiny("MixtralForCausalLM")), tmp_path)
    inputs = "quantization_config.config_groups.group_0.input_activations"
    edit(tmp_path, f"{inputs}.symmetric", False)
    with pytest.raises(lttune.Error, match="experts must be int8, with a symmetric"):
        load(tmp_path)
    edit(tmp_path, f"{inputs}.symmetric", True)
    edit(tmp_path, "quantization_config.ignore", ["lm_head", "re:.*experts"])
    with pytest.raises(lttune.Error, match=r"experts.* is the scale of no"):
        load(tmp_path)


@pytest.mark.parametrize("scheme", ["dynamic", "static"])
def test_an_fp8_checkpoint_is_loaded_converted_and_saved(tmp_path, scheme):
    folder = publish(tmp_path / "published", scheme, kind="float")
    model = load(folder, fuse=True)
    assert model.model.layers[0].mlp.up_proj.weight.dtype == torch.float8_e4m3fn
    simulated = type(model).from_pretrained(folder)
    assert error(logits(model), logits(simulated)) < 0.03
    assert error(logits(convert(simulated)), logits(model)) < 1e-3
    save(model, tmp_path / "saved")
    assert error(logits(load(tmp_path / "saved")), logits(model)) < 1e-3
    assert error(logits(type(model).from_pretrained(tmp_path / "saved")), logits(model)) < 0.03


def test_a_head_that_was_tied_is_saved_apart_or_refused(tmp_path):
    model = convert(tiny(tie_word_embeddings=True), head=True)
    save(model, tmp_path)
    assert_reads_back(model, tmp_path)
    with pytest.raises(lttune.Error, match=r"lm_head\.weight, which is tied"):
        save(convert(tiny("BartForConditionalGeneration"), head=True), tmp_path)


def test_save_pretrained_is_save_and_leaves_the_config_alone(tmp_path):
    model = copy.deepcopy(convert(tiny()))
    model.model.layers[0].mlp.up_proj.weight_scale.mul_(2)
    model.save_pretrained(tmp_path)
    assert_reads_back(model, tmp_path)
    assert not hasattr(model.config, "quantization_config")

    fresh = convert(tiny())
    fresh.load_state_dict(safetensors.load_file(tmp_path / "model.safetensors"))
    assert torch.equal(logits(fresh), logits(model))


def test_save_pretrained_fails_on_a_model_of_which_convert_saw_only_a_part(tmp_path):
    model = tiny()
    convert(model.model)
    with pytest.raises(lttune.Error, match=r"q_proj\.weight is int8.*lttune\.torch\.save"):
        model.save_pretrained(tmp_path)
    save(model, tmp_path)
    assert_reads_back(model, tmp_path)


def test_misuse_says_what_to_do(tmp_path):
    with pytest.raises(lttune.Error, match="convert first"):
        save(tiny(), tmp_path)
    with pytest.raises(lttune.Error, match="takes a transformers model"):
        save(convert(torch.nn.Linear(8, 8)), tmp_path)
    (tmp_path / "file").touch()
    with pytest.raises(lttune.Error, match="cannot write"):
        save(convert(tiny()), tmp_path / "file")
