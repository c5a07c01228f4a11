"""`save` and `load` on diffusers' models."""

import pytest
import torch
from safetensors.torch import load_file, save_file

import lttune
from lttune.torch import convert, load, save
from tests.torch.checkpoints.published import assert_same_state, edit, files_of
from tests.torch.diffusion import FAMILIES, denoised, denoiser, diffusers, pipeline_of
from tests.torch.models import error, int8_names

pytestmark = pytest.mark.filterwarnings("ignore:only")
WEIGHTS = "diffusion_pytorch_model.safetensors"


@pytest.mark.parametrize("options", [{}, {"small": True, "rotate": False}])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_model_takes_the_place_of_its_floats_and_reads_back(tmp_path, family, options):
    (floats := denoiser(family)).save_pretrained(tmp_path, max_shard_size="200kB")
    model = convert(type(floats).from_pretrained(tmp_path, torch_dtype=torch.bfloat16), **options)
    save(model, tmp_path)
    assert sorted(files_of(tmp_path)) == ["config.json", WEIGHTS]
    assert load_file(tmp_path / WEIGHTS)[f"{int8_names(model)[0]}.weight"].dtype == torch.int8
    loaded = load(tmp_path)
    assert_same_state(loaded, model)
    assert torch.equal(denoised(loaded), denoised(model))
    assert "quantization_config" not in {*model.config, *loaded.config}


def test_shards_a_variant_and_a_pipelines_subfolder_read_back_in_any_dtype(tmp_path):
    pipeline_of("wan", model := denoiser("wan")).save_pretrained(tmp_path, variant="int8")
    save(convert(model), tmp_path / "transformer", max_shard_size="50kB", variant="int8")
    place = {"subfolder": "transformer", "variant": "int8"}
    assert_same_state(load(tmp_path, **place), model)
    halved = load(tmp_path, dtype=torch.bfloat16, **place)
    assert halved.blocks[0].attn1.to_q.weight.dtype == torch.bfloat16
    assert halved.scale_shift_table.dtype == torch.float32  # As diffusers keeps it.
    assert error(denoised(halved), denoised(model)) < 0.02
    with pytest.raises(lttune.Error, match=r"it is a pipeline.*subfolder="):
        load(tmp_path)


def test_diffusers_refuses_the_files_and_writes_a_loaded_model_as_floats(tmp_path):
    save(model := convert(denoiser("flux")), tmp_path / "int8")
    with pytest.raises(ValueError, match="compressed-tensors"):
        type(model).from_pretrained(tmp_path / "int8")
    load(tmp_path / "int8").save_pretrained(tmp_path / "floats")
    assert error(denoised(type(model).from_pretrained(tmp_path / "floats")), denoised(model)) < 0.01
    with pytest.raises(lttune.Error, match="not quantised"):
        load(tmp_path / "floats")


class Own(diffusers.WanTransformer3DModel):
    """A program's own class."""


def test_a_programs_own_class_reads_back(tmp_path):
    save(convert(Own.from_config(denoiser("wan").config)), tmp_path)
    assert type(load(tmp_path)) is Own
    edit(tmp_path, "_class_name", "Unknown")
    with pytest.raises(lttune.Error, match="Unknown, which diffusers lacks"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("lost", "message"),
    [
        ("proj_out.bias", r"files lack proj_out\.bias"),
        ("blocks.0.attn1.to_q.weight_scale", r"files lack blocks\.0\.attn1\.to_q\.weight_scale"),
        ("blocks.0.attn1.to_q.rotation_block", "rotation_block is 0"),
    ],
)
def test_files_that_lack_a_tensor_are_refused(tmp_path, lost, message):
    save(convert(denoiser("wan")), tmp_path)
    tensors = {key: t.clone() for key, t in load_file(tmp_path / WEIGHTS).items() if key != lost}
    save_file(tensors, tmp_path / WEIGHTS)
    with pytest.raises(lttune.Error, match=message):
        load(tmp_path)


def test_misuse_says_what_to_do_and_changes_no_file(tmp_path):
    save(model := convert(denoiser("flux")), tmp_path)
    before = files_of(tmp_path)
    with pytest.raises(lttune.Error, match="takes no device_map"):
        load(tmp_path, device_map="cpu")
    with pytest.raises(lttune.Error, match="safetensors alone"):
        save(model, tmp_path, safe_serialization=False)
    with pytest.raises(lttune.Error, match=r"pipeline\.transformer"):
        save(pipeline_of("flux", model), tmp_path)
    model.fuse_qkv_projections()
    with pytest.raises(lttune.Error, match="config describes no such"):
        save(model, tmp_path)
    assert files_of(tmp_path) == before
    edit(tmp_path, "joint_attention_dim", 40)
    with pytest.raises(lttune.Error, match="another shape"):
        load(tmp_path)
