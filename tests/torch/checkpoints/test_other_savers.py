"""Other libraries' `save_pretrained` on converted models, over a folder that holds a model."""

import pytest
import torch
from torch import nn

import lttune
from lttune.torch import convert, load, save
from tests.torch.checkpoints.published import assert_same_state, files_of
from tests.torch.models import error, logits, tiny, transformers

from_pretrained = transformers.AutoModelForCausalLM.from_pretrained


@pytest.mark.parametrize("family", ["GPT2LMHeadModel", "LlamaForCausalLM", "MixtralForCausalLM"])
@pytest.mark.filterwarnings("ignore:.*fuse")
def test_transformers_writes_floats_if_convert_saw_only_a_part(tmp_path, family):
    save(convert(tiny()), tmp_path)
    convert((model := tiny(family)).base_model, fuse=True)
    model.save_pretrained(tmp_path)
    assert error(logits(from_pretrained(tmp_path)), logits(tiny(family))) < 0.03
    save(model, tmp_path)
    assert_same_state(load(tmp_path), model)


def test_the_hubs_mixin_writes_floats(tmp_path):
    from huggingface_hub import PyTorchModelHubMixin

    class Model(nn.Module, PyTorchModelHubMixin):
        def __init__(self, width: int):
            super().__init__()
            self.layers = nn.Sequential(nn.Linear(width, width), nn.Linear(width, width))

    (model := Model(40)).save_pretrained(tmp_path)
    expected = model.layers(x := torch.randn(3, 40))
    convert(model).save_pretrained(tmp_path)
    assert error(Model.from_pretrained(tmp_path).layers(x), expected) < 0.02


def test_diffusers_writes_floats_of_a_model_and_of_a_pipeline(tmp_path):
    diffusers = pytest.importorskip("diffusers")
    blocks = {"down_block_types": ["AttnDownBlock2D"], "up_block_types": ["AttnUpBlock2D"]}
    unet = diffusers.UNet2DModel(8, block_out_channels=[32], layers_per_block=1, **blocks).eval()
    pipeline = diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler())
    pipeline.save_pretrained(tmp_path)
    expected = unet(x := torch.randn(1, 3, 8, 8), 5).sample
    with pytest.warns(match="only"):
        convert(unet)
    for writer, folder in (unet, tmp_path / "unet"), (pipeline, tmp_path):
        writer.save_pretrained(folder)
        again = diffusers.DDPMPipeline.from_pretrained(tmp_path).unet
        assert 0 < error(again(x, 5).sample, expected) < 0.02


def test_sentence_transformers_writes_floats(tmp_path):
    library = pytest.importorskip("sentence_transformers")
    words = {word: index for index, word in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "a"])}
    transformers.BertTokenizer(vocab=words).save_pretrained(tmp_path)
    transformers.BertModel(tiny("BertForMaskedLM").config).save_pretrained(tmp_path)
    model = library.SentenceTransformer(str(tmp_path), device="cpu")
    model.append(library.sentence_transformer.modules.Dense(64, 32))
    expected = model.encode(["a a"], convert_to_tensor=True)
    convert(model).save_pretrained(str(tmp_path), create_model_card=False)
    again = library.SentenceTransformer(str(tmp_path), device="cpu")
    assert 0 < error(again.encode(["a a"], convert_to_tensor=True), expected) < 0.03


def test_adapters_are_saved_apart_or_merged(tmp_path):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["q_proj", "up_proj"], init_lora_weights=False)
    tiny().save_pretrained(tmp_path / "base")
    tuned = peft.get_peft_model(from_pretrained(str(tmp_path / "base")), config).eval()
    tuned.save_pretrained(tmp_path / "adapter")
    expected, before = logits(tuned), files_of(tmp_path / "base")
    for model in convert(tuned), convert(from_pretrained(str(tmp_path / "adapter"))):
        with pytest.raises(lttune.Error, match="merge_and_unload"):
            save(model, tmp_path / "base")
        model.save_pretrained(tmp_path / "again")
        assert torch.equal(logits(from_pretrained(str(tmp_path / "again"))), expected)
    assert files_of(tmp_path / "base") == before
    save(tuned.merge_and_unload(), tmp_path / "merged")
    assert error(logits(load(tmp_path / "merged")), expected) < 0.04
