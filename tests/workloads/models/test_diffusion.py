import json
import sys
from contextlib import nullcontext

import diffusers
import pytest

import lttune.torch
from lttune.errors import ArgumentError, CacheWarning, FileError, SetupError
from lttune.workloads.models import model_layers
from tests.torch.diffusion import FAMILIES
from tests.workloads.models.test_models import TINY, TINY_LAYERS


def config(family, **changes):
    name, sizes, _ = FAMILIES[family]
    return {"_class_name": name, **sizes, **changes}


FLUX, QWEN, UNET = map(config, ("flux", "qwen", "unet"))
WAN, WIDER_WAN = config("wan", ffn_dim=176), config("wan", ffn_dim=208)
# An old name for several classes, which the norm tells apart.
PIXART = {"_class_name": "Transformer2DModel", "norm_type": "ada_norm_single", "num_layers": 2}
PIXART |= {"attention_head_dim": 4, "in_channels": 4, "patch_size": 2, "sample_size": 8}
PIPELINE = {
    "model_index.json": {
        "_class_name": "WanPipeline",
        "boundary_ratio": 0.875,
        "text_encoder": ["transformers", "LlamaModel"],
        "transformer": ["diffusers", "WanTransformer3DModel"],
        "transformer_2": ["diffusers", "WanTransformer3DModel"],
        "unet": [None, None],
    },
    "text_encoder/config.json": json.loads(TINY),
    "transformer/config.json": WAN,
    "transformer_2/config.json": WIDER_WAN,
}


def random_model(fields):
    return getattr(diffusers, fields["_class_name"]).from_config(fields)


def int8_sizes(model):
    layers = (m for m in model.modules() if isinstance(m, lttune.torch.Int8Linear))
    return {(layer.in_features, layer.out_features) for layer in layers}


def converted(fields, small=False):
    with pytest.warns(UserWarning, match="Conv2d") if fields is UNET else nullcontext():
        return int8_sizes(lttune.torch.convert(random_model(fields), small=small))


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(json.dumps(content))
    return str(folder)


@pytest.fixture(params=["folder", "hub"])
def publish(request, tmp_path, in_process):
    """Put files on the disk or on the hub, and return the name for --model."""

    def upload(files):
        hub = request.getfixturevalue("hub")
        hub.files = {name: json.dumps(content).encode() for name, content in files.items()}
        return "owner/model"

    return upload if request.param == "hub" else lambda files: write(tmp_path, files)


@pytest.mark.parametrize("fields", [FLUX, WAN, QWEN, UNET, PIXART], ids=lambda f: f["_class_name"])
def test_the_layers_are_those_that_convert_replaces(in_process, tmp_path, fields):
    name = write(tmp_path, {"config.json": fields})
    assert set(model_layers(name)) == converted(fields)
    assert (
        set(model_layers(name, lm_head=True)) == converted(fields, small=True) > converted(fields)
    )


@pytest.mark.parametrize("stray", [{}, {"config.json": {"Name": ["Wan"]}}])
def test_a_pipeline_gives_each_of_its_denoisers(publish, stray):
    found = set(model_layers(publish(PIPELINE | stray)))
    assert found == converted(WAN) | converted(WIDER_WAN)
    assert {(64, 176), (64, 208)} < found


def test_a_subfolder_gives_that_part(publish):
    name = publish(PIPELINE)
    assert set(model_layers(f"{name}/transformer_2")) == converted(WIDER_WAN)
    assert model_layers(f"{name}/text_encoder") == TINY_LAYERS


def test_the_index_stands_for_its_folder(in_process, tmp_path):
    name = write(tmp_path, PIPELINE)
    assert model_layers(f"{name}/model_index.json") == model_layers(name)


@pytest.mark.parametrize(
    ("index", "message"),
    [
        ({"prior": ["diffusers", "PriorTransformer"]}, r"no transformer or unet; .*\(prior\)"),
        ({"../unet": ["diffusers", "UNet2DModel"]}, "no transformer or unet"),
        ([], "no transformer or unet"),
        ({"unet": ["diffusers", "UNet2DModel"]}, r"unet.*config\.json"),
    ],
)
def test_a_pipeline_without_a_denoiser_is_refused(publish, index, message):
    with pytest.raises(FileError, match=message):
        model_layers(publish({"model_index.json": index}))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"_class_name": "Mine"}, 'no model with the _class_name "Mine".*--shapes'),
        ({"_class_name": "DDIMScheduler"}, "no model with"),
        ({"_class_name": "ModelMixin"}, "no model with"),
        ({"_class_name": ["own", "Model"]}, "no model with"),
        ({**WAN, "ffn_dim": "176"}, "diffusers cannot build WanTransformer3DModel"),
    ],
)
def test_a_refusal_names_its_cause(publish, fields, message):
    with pytest.raises(FileError, match=message):
        model_layers(f"{publish({'unet/config.json': fields})}/unet")


def test_a_class_that_diffusers_lacks_is_read_from_its_weights(in_process, tmp_path):
    random_model(WAN).save_pretrained(tmp_path, max_shard_size="200KB")
    name = write(tmp_path, {"config.json": {"_class_name": "WanModel", "model_type": "t2v"}})
    with pytest.warns(CacheWarning, match="names and shapes of its weights"):
        assert set(model_layers(name)) == converted(WAN, small=True)
    min(tmp_path.glob("*.safetensors")).unlink()
    with pytest.raises(FileError, match=r"cannot read .*00001-of"):
        model_layers(name)


def test_a_model_that_was_saved_in_int8_gives_its_int8_layers(in_process, tmp_path):
    model = lttune.torch.convert(random_model(FLUX), skip=["proj_out"])
    lttune.torch.save(model, tmp_path)
    assert set(model_layers(str(tmp_path))) == int8_sizes(model) < converted(FLUX)


def test_tp_is_refused(tmp_path):
    with pytest.raises(ArgumentError, match="cannot be split by --tp"):
        model_layers(write(tmp_path, PIPELINE), tp=2)


def test_a_missing_library_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "diffusers", None)
    with pytest.raises(SetupError, match=r"needs diffusers: pip install diffusers$"):
        model_layers(write(tmp_path, PIPELINE))


@pytest.mark.slow
def test_a_models_own_code_is_never_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [path for path in sys.path if path])
    index = {"_class_name": ["own", "Pipeline"], "unet": ["own", "WanTransformer3DModel"]}
    config = {**WAN, "auto_map": {"AutoModel": "own.Model"}}
    write(tmp_path, {"model_index.json": index, "unet/config.json": config})
    for name in "own.py", "diffusers.py", "unet/own.py":
        (tmp_path / name).write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.warns(CacheWarning, match="code of its own, which is never run.* diffusers'"):
        assert set(model_layers(".")) == converted(WAN)
    assert not (tmp_path / "ran").exists()
