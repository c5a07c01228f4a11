import re
import sys

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import lttune
from lttune.torch import convert, load, save
from tests.torch.checkpoints.published import (
    ACTIVATIONS,
    assert_same_state,
    changed_tensors,
    edit,
    publish,
    quantize_files,
    w8a8,
)
from tests.torch.models import LLAMA, error, int8_names, logits, tiny, transformers

from_pretrained = transformers.AutoModelForCausalLM.from_pretrained
GROUP = "quantization_config.config_groups.group_0"


@pytest.mark.parametrize("strategy", ["channel", "tensor"])
@pytest.mark.parametrize("scheme", ACTIVATIONS)
def test_a_published_model_has_the_logits_that_its_library_simulates(tmp_path, scheme, strategy):
    publish(tmp_path, scheme, {"strategy": strategy})
    model, simulated = load(tmp_path), from_pretrained(tmp_path)
    assert len(int8_names(model)) == 13
    # The library finds a symmetric scale by dividing by 127.5, so some values round the other way.
    near = 0.02 if scheme in ("dynamic", "per tensor") else 0.004
    assert error(logits(model), logits(simulated)) < near
    assert error(logits(model), logits(tiny("Qwen2ForCausalLM"))) < 0.08
    assert torch.equal(logits(load(tmp_path, fuse=True)), logits(model))


@pytest.mark.parametrize("has_run", [False, True])
@pytest.mark.parametrize("scheme", ["dynamic", "static asymmetric"])
def test_convert_gives_the_same_layers_as_load(tmp_path, scheme, has_run):
    model = from_pretrained(publish(tmp_path, scheme, dtype=torch.bfloat16))
    if has_run:
        logits(model)
    convert(model)
    assert_same_state(model, load(tmp_path))
    assert torch.equal(logits(model.float()), logits(load(tmp_path, dtype=torch.float32)))


def test_one_layer_of_a_checkpoint_converts_alone(tmp_path):
    stored = from_pretrained(publish(tmp_path)).model.layers[0].mlp.up_proj
    with pytest.raises(lttune.Error, match="call convert"):
        lttune.torch.Int8Linear.from_linear(stored)
    assert_same_state(convert(stored), load(tmp_path).model.layers[0].mlp.up_proj)


def test_a_skipped_layer_goes_on_being_simulated(tmp_path):
    model = convert(from_pretrained(publish(tmp_path, "static")), skip=["mlp"])
    assert len(int8_names(model)) == 8
    assert error(logits(model), logits(load(tmp_path))) < 0.004


def test_convert_refuses_another_scheme_and_rotation_and_changes_nothing(tmp_path):
    model = from_pretrained(publish(tmp_path, weights={"num_bits": 4, "strategy": "channel"}))
    with pytest.raises(lttune.Error, match=r"q_proj: .* weights with num_bits=4"):
        convert(model)
    with pytest.raises(lttune.Error, match="rotate=True needs float weights"):
        convert(model, rotate=True)
    assert not int8_names(model)
    with pytest.raises(lttune.Error, match="rotate=True needs float weights"):
        convert(load(publish(tmp_path / "int8")), skip="down_proj", rotate=True)


def test_shards_load_with_no_float_copy_and_without_the_library(tmp_path, monkeypatch):
    expected = logits(load(publish(tmp_path / "whole")))
    publish(tmp_path, max_shard_size="20kB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 3
    for name in [name for name in sys.modules if name.startswith("compressed_tensors")]:
        monkeypatch.setitem(sys.modules, name, None)
    monkeypatch.setenv("HF_DEACTIVATE_ASYNC_LOAD", "1")  # Other threads would go unseen.
    seen = set()

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, _, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            if type(result) is torch.Tensor and result.shape == (88, 64) and not result.is_meta:
                seen.add(result.dtype)
            return result

    with Watch():
        model = load(tmp_path)
    assert seen == {torch.int8}
    assert torch.equal(logits(model), expected)


def test_arguments_reach_the_layers_the_config_and_from_pretrained(tmp_path):
    publish(tmp_path / "inner")
    options = {"dtype": torch.float16, "attn_implementation": "eager", "use_cache": False}
    model = load(tmp_path, subfolder="inner", cache="c.csv", fuse=True, device_map="cpu", **options)
    assert (model.dtype, model.config._attn_implementation) == (torch.float16, "eager")
    assert not model.config.use_cache
    assert model.model.layers[0].mlp.up_proj.cache.endswith("c.csv")
    assert model.model.layers[0].mlp.up_proj.weight.share
    assert model.generate(torch.tensor([[5]]), max_new_tokens=2).shape == (1, 3)


def test_an_early_writers_file_loads(tmp_path):
    """Those had scalar scales, zero points of 0 for symmetric schemes, and another status."""
    expected = logits(load(publish(tmp_path, "static", {"strategy": "tensor"})))
    with changed_tensors(tmp_path) as tensors:
        for key in [key for key in tensors if key.endswith("_scale")]:
            tensors[key] = tensors[key].squeeze()
            tensors[key.replace("_scale", "_zero_point")] = torch.zeros(1, dtype=torch.int8)
    edit(tmp_path, "quantization_config.quantization_status", "frozen")
    assert torch.equal(logits(load(tmp_path)), expected)


@pytest.mark.parametrize("kind", ["int", "float"])
def test_floats_beside_scales_are_quantised_with_those(tmp_path, kind):
    expected = load(publish(tmp_path / "compressed", kind=kind))
    assert_same_state(load(publish(tmp_path / "frozen", kind=kind, is_compressed=False)), expected)
    logits(simulated := from_pretrained(tmp_path / "compressed"))  # That decompresses it.
    simulated.save_pretrained(tmp_path / "decompressed")
    assert_same_state(load(tmp_path / "decompressed"), expected)


def test_values_that_were_cast_to_floats_keep_their_meaning(tmp_path):
    expected = load(publish(tmp_path))
    with changed_tensors(tmp_path) as tensors:
        tensors |= {key: tensor.float() for key, tensor in tensors.items()}
    assert_same_state(load(tmp_path), expected)


@pytest.mark.parametrize(
    ("path", "value"),
    [
        ("quantization_config.ignore", []),
        ("quantization_config.ignore", ["re:.*mlp"]),
        (f"{GROUP}.targets", ["re:.*attn"]),
        ("quantization_config.quantization_status", "decompressed"),
    ],
)
def test_the_files_say_which_layers_are_int8(tmp_path, path, value):
    expected = load(publish(tmp_path))
    edit(tmp_path, path, value)
    assert_same_state(load(tmp_path), expected)


UP = "model.layers.0.mlp.up_proj"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({f"{UP}.weight_scale": None}, "up_proj.weight is torch.int8, but the files lack"),
        ({f"{UP}.weight": None}, "lack model.layers.0.mlp.up_proj.weight"),
        ({"model.norm.weight": None}, "lack model.norm.weight"),
        ({f"{UP}.weight_scale": torch.ones(88, 2)}, r"scales \[88, 2\] do not fit"),
        ({f"{UP}.weight_scale": torch.ones(1, 64)}, r"scales \[1, 64\] do not fit"),
        ({f"{UP}.weight_zero_point": torch.ones(88, 1)}, "symmetric weights"),
        ({f"{UP}.weight": torch.ones(88, 64).to(torch.float8_e4m3fn)}, "config says torch.int8"),
        ({f"{UP}.weight": torch.full((88, 64), 9.5)}, "floats that do not fit its scales"),
        ({f"{UP}.rotation_block": torch.tensor([64])}, "its rotation_block is 64"),
        ({"model.embed_tokens.weight_scale": torch.ones(99, 1)}, "a quantised Embedding"),
    ],
)
def test_files_that_make_no_model_are_refused(tmp_path, changes, message):
    with changed_tensors(publish(tmp_path)) as tensors:
        for key, tensor in changes.items():
            tensors.pop(key) if tensor is None else tensors.update({key: tensor})
    with pytest.raises(lttune.Error, match=message):
        load(tmp_path)


def qwen_vl():
    rope = {"rope_type": "default", "mrope_section": [2, 3, 3], "rope_theta": 1e4}
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 48, "num_heads": 2}
    config = transformers.Qwen2_5_VLConfig(
        text_config=LLAMA | {"rope_parameters": rope, "bos_token_id": 1, "eos_token_id": 2},
        vision_config=vision | {"out_hidden_size": 64, "fullatt_block_indexes": [0]},
    )
    return transformers.Qwen2_5_VLForConditionalGeneration(config), ["re:visual.*", "lm_head"]


def gemma3():
    vision = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2}
    vision |= {"num_hidden_layers": 1, "image_size": 28, "patch_size": 14, "vision_use_head": False}
    config = transformers.Gemma3Config(
        text_config=LLAMA | {"head_dim": 16}, vision_config=vision, mm_tokens_per_image=4
    )
    ignore = ["re:model.vision_tower.vision_model.*", "lm_head"]
    return transformers.Gemma3ForConditionalGeneration(config), ignore


@pytest.mark.parametrize("make", [qwen_vl, gemma3, lambda: (tiny(tie_word_embeddings=True), [])])
def test_float_layers_need_not_be_ignored_under_todays_names(tmp_path, make):
    model, ignore = make()
    is_chosen = re.compile(r"(?!.*vis).*_proj\.").match
    quantize_files(model.eval(), tmp_path, is_chosen, quantization_config=w8a8(ignore))
    loaded = load(tmp_path, dtype=torch.float16)
    assert len(int8_names(loaded)) == 14
    assert {parameter.dtype for parameter in loaded.parameters() if parameter.dim() > 1} == {
        torch.float16
    }
    assert error(logits(load(tmp_path)), logits(model)) < 0.05


def test_only_a_float_model_gets_the_advice_to_convert_it(tmp_path):
    tiny().save_pretrained(tmp_path)
    with pytest.raises(lttune.Error, match=r"not quantised.*call convert"):
        load(tmp_path)
    quantize_files(tiny(), tmp_path, lambda key: "_proj" in key, torch.float8_e4m3fn)
    with pytest.raises(lttune.Error, match="ModelOpt"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("dtype", "fields"),
    [
        (torch.float8_e4m3fn, {}),
        (torch.int8, {}),
        (torch.int8, {"compression_config": w8a8(["lm_head"])}),
        (torch.float8_e4m3fn, {"quantization_config": {"quant_method": "unheard of"}}),
        (torch.int8, {"quantization_config": w8a8(["re:.*mlp", "lm_head"])}),
        (torch.int8, {"quantization_config": w8a8([])}),
    ],
)
def test_convert_refuses_a_model_that_transformers_misread(tmp_path, dtype, fields):
    model = from_pretrained(
        quantize_files(tiny(), tmp_path, lambda k: "_proj" in k, dtype, **fields)
    )
    with pytest.raises(lttune.Error, match=r"lttune\.torch\.load"):
        convert(model)
    assert not int8_names(model)


def test_a_loaded_model_takes_an_adapter_and_trains_it(tmp_path):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["q_proj", "up_proj"], init_lora_weights=False)
    tuned = peft.get_peft_model(tiny("Qwen2ForCausalLM"), config).eval()
    tuned.save_pretrained(tmp_path / "adapter")
    base = load(publish(tmp_path / "base"), fuse=True)
    model = peft.PeftModel.from_pretrained(base, tmp_path / "adapter", is_trainable=True)
    assert error(logits(model), logits(tuned)) < 0.05
    gradients = []
    for each in model, tuned:
        with torch.enable_grad():
            logits(each).square().sum().backward()
        gradients.append(each.model.model.layers[0].self_attn.q_proj.lora_A.default.weight.grad)
    assert error(*gradients) < 0.1

    tuned.save_pretrained(tmp_path / "base")  # transformers adds one that it finds in the folder.
    assert error(logits(load(tmp_path / "base")), logits(tuned)) < 0.05


@pytest.mark.parametrize("is_automatic", [False, True])
def test_a_device_map_offloads_int8_layers(tmp_path, is_automatic):
    pytest.importorskip("accelerate")
    places = dict.fromkeys(
        ["model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head"], "cpu"
    )
    places |= {"model.layers.0": "cpu", "model.layers.1": "disk"}
    where = {"device_map": "auto", "max_memory": {"cpu": "110kB"}}
    where = where if is_automatic else {"device_map": places}
    for index, other in enumerate([tiny(), tiny(initializer_range=0.05)]):  # One folder for both.
        save(expected := convert(other), tmp_path / str(index))
        model = load(tmp_path / str(index), offload_folder=tmp_path / "offload", **where)
        assert model.model.layers[1].mlp.up_proj.weight.is_meta
        assert error(logits(model), logits(expected)) < 0.03
    with pytest.raises(lttune.Error, match="before it is offloaded"):
        save(model, tmp_path / "again")
    with pytest.raises(lttune.Error, match="give an offload_folder"):
        load(tmp_path / "0", **where)


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        ("quantization_config", None, "has scales, but config.json has no quantization_config"),
        ("quantization_config.quant_method", "gptq", "quant_method='gptq'"),
        ("quantization_config.kv_cache_scheme", {"num_bits": 8}, "kv_cache_scheme"),
        ("quantization_config.sparsity_config", {"format": "sparse-24-bitmask"}, "sparse-24"),
        (f"{GROUP}.targets", ["re:("], "not a regular expression"),
        (f"{GROUP}.targets", "Linear", "must list layers"),
        (f"{GROUP}.weights.rotation_block", 64, "its rotation_block is 0"),
        (f"{GROUP}.input_activations", {"strategy": "tensor"}, "lack its input_scale"),
        (f"{GROUP}.targets", None, "must list its targets"),
        (f"{GROUP}.format", "pack-quantized", "format='pack-quantized'"),
        (f"{GROUP}.input_activations", None, "W8A16"),
        (f"{GROUP}.output_activations", {"num_bits": 8}, "output_activations"),
        (f"{GROUP}.weights.type", "float", "activations with type='int'"),
        (f"{GROUP}.weights.symmetric", False, "weights with symmetric=False"),
        (f"{GROUP}.weights.group_size", 128, "weights with group_size=128"),
        (f"{GROUP}.input_activations.num_bits", 4, "activations with num_bits=4"),
        (f"{GROUP}.input_activations.dynamic", False, "static activations with strategy='token'"),
        ("architectures", ["Elsewhere"], "Elsewhere.*trust_remote_code"),
        ("intermediate_size", 96, "cannot load"),
    ],
)
def test_what_cannot_run_is_refused_by_name(tmp_path, path, value, message):
    edit(publish(tmp_path), path, value)
    with pytest.raises(lttune.Error, match=message):
        load(tmp_path)


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
def test_a_file_that_is_cut_short_or_absent_is_an_error(tmp_path, name):
    path = publish(tmp_path) / name
    for damage in lambda: path.write_bytes(path.read_bytes()[:200]), path.unlink:
        damage()
        with pytest.raises(lttune.Error, match="cannot load"):
            load(tmp_path)


OWN_CODE = """
import pathlib, transformers
pathlib.Path({mark!r}).touch()
class OwnConfig(transformers.Qwen2Config):
    model_type = "own"
class Own(transformers.Qwen2ForCausalLM):
    config_class = OwnConfig
"""


def test_a_models_own_code_runs_only_if_trusted(tmp_path, monkeypatch):
    monkeypatch.setattr(
        "transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "code")
    )
    monkeypatch.setattr(sys, "path", list(sys.path))
    expected, mark = logits(load(publish(tmp_path))), tmp_path / "ran"
    (tmp_path / "own.py").write_text(OWN_CODE.format(mark=str(mark)))
    edit(tmp_path, "model_type", "own")
    edit(tmp_path, "architectures", ["Own"])
    edit(tmp_path, "auto_map", {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.Own"})
    with pytest.raises(lttune.Error, match="trust_remote_code"):
        load(tmp_path)
    assert not mark.exists()
    assert torch.equal(logits(load(tmp_path, trust_remote_code=True)), expected)


def test_the_missing_extra_is_named(monkeypatch):
    monkeypatch.delattr(lttune.torch.checkpoints, "quantizer", raising=False)
    monkeypatch.delitem(sys.modules, "lttune.torch.checkpoints.quantizer", raising=False)
    monkeypatch.setitem(sys.modules, "transformers.quantizers", None)
    with pytest.raises(lttune.Error, match="transformers extra"):
        load("anywhere")
