import sys

import pytest
import torch
from lttune.torch.fusion.owning import joins
from torch.utils._python_dispatch import TorchDispatchMode

import lttune
from lttune.torch import convert, load
from tests.torch.checkpoints.published import ACTIVATIONS, edit, publish
from tests.torch.models import error, int8_names, logits, tiny, transformers

safetensors = pytest.importorskip("safetensors.torch")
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
    torch.testing.assert_close(model.state_dict(), load(tmp_path).state_dict(), rtol=0, atol=0)
    assert torch.equal(logits(model.float()), logits(load(tmp_path, dtype=torch.float32)))


def test_one_layer_of_a_checkpoint_converts_alone(tmp_path):
    stored = from_pretrained(publish(tmp_path)).model.layers[0].mlp.up_proj
    with pytest.raises(lttune.Error, match="call convert"):
        lttune.torch.Int8Linear.from_linear(stored)
    expected = load(tmp_path).model.layers[0].mlp.up_proj.state_dict()
    torch.testing.assert_close(convert(stored).state_dict(), expected, rtol=0, atol=0)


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
            if isinstance(result, torch.Tensor) and result.shape == (88, 64) and not result.is_meta:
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
    assert len(joins(model)) == 4
    assert model.generate(torch.tensor([[5]]), max_new_tokens=2).shape == (1, 3)


def test_an_early_writers_file_loads(tmp_path):
    """Those had scalar scales, zero points of 0 for symmetric schemes, and another status."""
    expected = logits(load(publish(tmp_path, "static", {"strategy": "tensor"})))
    tensors = safetensors.load((tmp_path / "model.safetensors").read_bytes())
    for key in [key for key in tensors if key.endswith("_scale")]:
        tensors[key] = tensors[key].squeeze()
        tensors[key.replace("_scale", "_zero_point")] = torch.zeros(1, dtype=torch.int8)
    safetensors.save_file(tensors, tmp_path / "model.safetensors")
    edit(tmp_path, "quantization_config.quantization_status", "frozen")
    assert torch.equal(logits(load(tmp_path)), expected)


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        ("quantization_config", None, "not quantised"),
        ("quantization_config.quant_method", "gptq", "quant_method='gptq'"),
        ("quantization_config.kv_cache_scheme", {"num_bits": 8}, "kv_cache_scheme"),
        ("quantization_config.transform_config", {"config_groups": {}}, "transform_config"),
        ("quantization_config.sparsity_config", {"format": "sparse-24-bitmask"}, "sparse-24"),
        ("quantization_config.ignore", [], r"lack lm_head\.weight_scale"),
        ("quantization_config.ignore", ["re:("], "not a regular expression"),
        (f"{GROUP}.targets", ["re:.*attn"], "scale of no linear layer"),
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
