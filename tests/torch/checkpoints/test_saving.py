import copy
import json

import pytest
import torch

import lttune
from lttune.torch import convert, load, save
from tests.torch.checkpoints.published import publish
from tests.torch.models import FAMILIES, SCHEMES, error, int8_names, logits, tiny, with_scheme

safetensors = pytest.importorskip("safetensors.torch")
pytestmark = pytest.mark.filterwarnings("ignore:only", "ignore:the model reads")
OURS_ONLY = "GPT2LMHeadModel", "Llama4ForCausalLM"


def assert_reads_back(model, folder):
    assert torch.equal(logits(load(folder)), logits(model))
    assert error(logits(type(model).from_pretrained(folder)), logits(model)) < 0.03


def described(folder):
    return json.loads((folder / "config.json").read_bytes())["quantization_config"]


@pytest.mark.parametrize("family", sorted({*FAMILIES} - {*OURS_ONLY, "MixtralForCausalLM"}))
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

    model = convert(tiny("MixtralForCausalLM"))
    save(model, tmp_path)
    assert torch.equal(logits(load(tmp_path)), logits(model))
    block, ignore = "model.layers.1.block_sparse_moe", described(tmp_path)["ignore"]
    for name in f"{block}.gate", f"{block}.experts.0.gate_proj", "lm_head":
        assert any(match_name(name, target) for target in ignore)
    assert not any(match_name(name, target) for name in int8_names(model) for target in ignore)


def test_transformers_reads_float_experts_in_its_own_layout(tmp_path):
    model = convert(tiny("MixtralForCausalLM"))
    save(model, tmp_path, save_original_format=False)
    assert_reads_back(model, tmp_path)


def test_int8_experts_are_refused_and_not_taken_for_floats(tmp_path):
    save(convert(tiny("MixtralForCausalLM")), tmp_path)
    tensors = safetensors.load((tmp_path / "model.safetensors").read_bytes())
    for key in [key for key in tensors if ".experts." in key]:
        tensors[key] = (1000 * tensors[key]).to(torch.int8)
        tensors[f"{key}_scale"] = torch.full((len(tensors[key]), 1), 0.001)
    safetensors.save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(lttune.Error, match="experts"):
        load(tmp_path)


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
