import contextlib
import copy
import json
import resource
import signal

import pytest
import torch

import lttune
from lttune.torch import convert, load, save
from tests.torch.checkpoints import model_types
from tests.torch.checkpoints.published import (
    assert_same_state,
    changed_tensors,
    edit,
    files_of,
    publish,
)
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
SAMPLE = "gemma3", "granitemoe", "llava", "nomic_bert", "qwen3_vl_moe", "whisper", "zamba2"
OURS_ONLY = "GPT2LMHeadModel", "Llama4ForCausalLM"


def assert_reads_back(model, folder):
    assert torch.equal(logits(load(folder)), logits(model))
    assert error(logits(type(model).from_pretrained(folder)), logits(model)) < 0.03


def described(folder):
    return json.loads((folder / "config.json").read_bytes())["quantization_config"]


@pytest.mark.parametrize("family", sorted({*FAMILIES} - {*OURS_ONLY, *MIXTURES}))
def test_a_family_reads_back_here_and_in_transformers(tmp_path, family):
    model = convert(tiny(family), rotate=False)
    save(model, tmp_path)
    assert_reads_back(model, tmp_path)


@pytest.mark.parametrize("scheme", sorted({*SCHEMES} - {"rotated", "rotated by 64"}))
def test_a_scheme_reads_back_from_a_fused_model_in_shards(tmp_path, scheme):
    model = convert(with_scheme(tiny(), scheme), fuse=True)
    save(model, tmp_path, max_shard_size="20kB")
    assert_reads_back(model, tmp_path)


def test_mixed_schemes_skipped_layers_and_a_dead_channel_read_back(tmp_path):
    model = tiny()
    model.model.layers[1].self_attn.o_proj.weight[3] = 0
    with_scheme(model.model.layers[0], "static asymmetric")
    save(convert(model, skip=["1.mlp"], rotate=False), tmp_path)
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

    model = convert(tiny("MixtralForCausalLM"), skip=["experts"], rotate=False)
    save(model, tmp_path)
    assert torch.equal(logits(load(tmp_path)), logits(model))
    block, ignore = "model.layers.1.block_sparse_moe", described(tmp_path)["ignore"]
    for name in f"{block}.gate", f"{block}.experts.0.gate_proj", "lm_head":
        assert any(match_name(name, target) for target in ignore)
    assert not any(match_name(name, target) for name in int8_names(model) for target in ignore)


def test_transformers_reads_float_experts_in_its_own_layout(tmp_path):
    model = convert(tiny("MixtralForCausalLM"), skip=["experts"], rotate=False)
    save(model, tmp_path, save_original_format=False)
    assert_reads_back(model, tmp_path)


@pytest.mark.parametrize("rows", [slice(None), slice(1)], ids=["by channel", "by tensor"])
def test_int8_experts_lie_apart_as_published_ones_do(tmp_path, rows):
    save(convert(tiny("MixtralForCausalLM"), rotate=False), tmp_path)
    key = "model.layers.1.block_sparse_moe.experts.2.w3.weight"
    with changed_tensors(tmp_path) as tensors:
        assert (tensors[key].dtype, tensors[key].shape) == (torch.int8, (88, 64))
        tensors[f"{key}_scale"] = scale = tensors[f"{key}_scale"][rows]
    found = load(tmp_path).model.layers[1].mlp.experts.gate_up_proj.scale[2, 88:]
    assert torch.equal(found, scale.flatten().expand(88))


@pytest.mark.parametrize("family", MIXTURES)
def test_int8_experts_read_back_and_transformers_does_not_misread_them(tmp_path, family):
    save(model := convert(tiny(family), rotate=False), tmp_path)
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
    with changed_tensors(tmp_path) as tensors:
        for name in "weight", "weight_scale":
            del tensors[f"model.layers.1.block_sparse_moe.experts.2.w2.{name}"]
    with pytest.raises(lttune.Error, match="cannot load"):
        load(tmp_path)


@pytest.mark.parametrize("scheme", ["dynamic", "static"])
def test_an_fp8_checkpoint_is_loaded_converted_and_saved(tmp_path, scheme):
    folder = publish(tmp_path / "published", scheme, kind="float")
    model = load(folder, fuse=True)
    assert model.model.layers[0].mlp.up_proj.weight.qdata.dtype == torch.float8_e4m3fn
    simulated = type(model).from_pretrained(folder)
    assert error(logits(model), logits(simulated)) < 0.03
    assert error(logits(convert(simulated)), logits(model)) < 1e-3
    save(model, tmp_path / "saved")
    assert error(logits(load(tmp_path / "saved")), logits(model)) < 1e-3
    assert error(logits(type(model).from_pretrained(tmp_path / "saved")), logits(model)) < 0.03


def test_a_head_that_was_tied_is_saved_apart(tmp_path):
    model = convert(tiny(tie_word_embeddings=True), head=True, rotate=False)
    save(model, tmp_path)
    assert_reads_back(model, tmp_path)
    for family in "BartForConditionalGeneration", "BertForMaskedLM", "T5ForConditionalGeneration":
        save(model := convert(tiny(family), head=True), tmp_path)
        assert_same_state(load(tmp_path), model)


@pytest.mark.parametrize("rotate", [False, 64, True])
def test_save_pretrained_is_save_and_leaves_the_config_alone(tmp_path, rotate):
    model = copy.deepcopy(convert(tiny(), rotate=rotate))
    model.model.layers[0].mlp.up_proj.weight.mul_(2)
    model.save_pretrained(tmp_path)
    assert_same_state(load(tmp_path), model)
    assert not hasattr(model.config, "quantization_config")

    fresh = convert(tiny())
    fresh.load_state_dict(safetensors.load_file(tmp_path / "model.safetensors"))
    assert torch.equal(logits(fresh), logits(model))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_bias_keeps_its_bits(tmp_path, dtype):
    model = convert(tiny("Qwen2ForCausalLM").to(dtype))
    model.model.layers[0].self_attn.k_proj.bias.data = torch.randn(32)
    save(model, tmp_path)
    assert_same_state(load(tmp_path), model)


@pytest.mark.parametrize("model_type", SAMPLE)
def test_a_sample_of_model_types_reads_back(tmp_path, model_type):
    model_types.assert_round_trip(model_types.built(model_type), tmp_path, rotate=True)


@pytest.mark.slow
@pytest.mark.parametrize("model_type", sorted(model_types.CLASSES))
def test_every_model_type_reads_back(tmp_path, model_type):
    if not (model := model_types.built(model_type)):
        pytest.skip("transformers builds no small one from its defaults")
    model_types.assert_round_trip(model, tmp_path, rotate=False)


class Own(type(tiny())):
    """A program's own class."""


def test_a_programs_own_class_reads_back(tmp_path):
    save(model := convert(Own(tiny().config).eval()), tmp_path)
    loaded = load(tmp_path)
    assert type(loaded) is Own
    assert_same_state(loaded, model)


@pytest.mark.parametrize(("before", "after"), [("50kB", "1GB"), ("1GB", "20kB"), ("20kB", "50kB")])
def test_a_model_takes_the_place_of_the_one_that_it_came_from(tmp_path, before, after):
    tiny().save_pretrained(folder := tmp_path / "model", max_shard_size=before)
    for name in "pytorch_model.bin", "model.fp16.safetensors", "tokenizer.json", "optimizer.bin":
        (folder / name).write_text(name)
    model = convert(type(tiny()).from_pretrained(folder))
    for each in folder, tmp_path / "fresh":
        save(model, each, max_shard_size=after)
    others = {name: name.encode() for name in ("tokenizer.json", "optimizer.bin")}
    assert files_of(folder) == files_of(tmp_path / "fresh") | others
    assert len(list(folder.iterdir())) == len(files_of(folder))
    save(loaded := load(folder), folder)
    for each in model, loaded, load(folder):
        assert_same_state(each, convert(tiny()))


def test_a_full_disk_leaves_the_folder_as_it_was(tmp_path):
    tiny().save_pretrained(tmp_path, max_shard_size="100kB")
    before, model = files_of(tmp_path), convert(tiny())
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
    try:
        with pytest.raises(lttune.Error, match="cannot write"):
            save(model, tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert files_of(tmp_path) == before
    assert len(list(tmp_path.iterdir())) == len(before)


def test_what_would_not_read_back_is_refused_before_a_file_changes(tmp_path):
    tiny().save_pretrained(tmp_path)
    before, pruned = files_of(tmp_path), convert(tiny())
    pruned.lm_head = torch.nn.Linear(64, 7)
    with pytest.raises(lttune.Error, match=r"config describes no such lm_head\.weight"):
        save(pruned, tmp_path)
    with pytest.raises(lttune.Error, match="a variant cannot share"):
        save(convert(tiny()), tmp_path, variant="int8")
    save(convert(tiny()), tmp_path, is_main_process=False)
    assert files_of(tmp_path) == before
    (tmp_path / "adapter_config.json").touch()
    with pytest.raises(lttune.Error, match="holds an adapter"):
        save(convert(tiny()), tmp_path)


def test_misuse_says_what_to_do(tmp_path):
    with pytest.raises(lttune.Error, match="convert first"):
        save(tiny(), tmp_path)
    with pytest.raises(lttune.Error, match="takes a transformers model"):
        save(convert(torch.nn.Linear(8, 8)), tmp_path)
    (tmp_path / "file").touch()
    with pytest.raises(lttune.Error, match="cannot write"):
        save(convert(tiny()), tmp_path / "file")
