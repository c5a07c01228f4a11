import pytest

from lttune.errors import CacheWarning, FileError
from lttune.workloads.models.ignoring import Ignored
from tests.workloads.models.test_families import DENSE, GATED, GQA

DOWN = "model.language_model.layers.1.mlp.down_proj"


def quantised(*ignore):
    return {**DENSE, "num_hidden_layers": 2, "quantization_config": {"ignore": ignore}}


@pytest.mark.parametrize(
    ("entry", "name", "is_ignored"),
    [
        (DOWN, DOWN, True),
        ("language_model.model.layers.1.mlp.down_proj", DOWN, True),
        ("model.layers.1", DOWN, True),
        ("down_proj", DOWN, True),
        ("re:.*mlp.down", DOWN, True),
        ("*.mlp.*", DOWN, True),
        ("re:visual.*", "model.visual.blocks.0.attn.qkv", True),
        ("model.layers.1", "model.layers.10.mlp.down_proj", False),
        ("model.layers.1", "model.vision_tower.encoder.layers.1.mlp.fc1", False),
        ("mlp.gate", "model.layers.1.mlp.gate_proj", False),
        ("re:.*mlp.gate$", "model.layers.1.mlp.gate_proj", False),
    ],
)
@pytest.mark.parametrize("key", ["ignore", "modules_to_not_convert"])
def test_an_entry_names_layers(key, entry, name, is_ignored):
    assert (name in Ignored({"quantization_config": {key: [entry]}})) == is_ignored


def test_a_shape_goes_only_when_every_block_ignores_it(layers):
    first, second = (f"model.layers.{block}.mlp.down_proj" for block in (0, 1))
    assert layers("llama", quantised(first)) == GQA + GATED
    assert layers("llama", quantised(first, second)) == GQA + GATED[:1]


def test_an_ignored_head_is_left_out_with_a_warning(layers):
    with pytest.warns(CacheWarning, match="--lm-head adds no output head: .* ignores it"):
        assert layers("llama", quantised("lm_head"), lm_head=True) == GQA + GATED


@pytest.mark.parametrize(
    ("entry", "message"), [("re:(", "is no pattern"), (3, "list of names"), ("*", "no linear")]
)
def test_a_bad_list_is_refused(layers, entry, message):
    with pytest.raises(FileError, match=message):
        layers("llama", quantised(entry))
