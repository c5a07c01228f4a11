import pytest

from lttune.errors import CacheWarning, FileError
from lttune.workloads.models.quantization import Quantization
from lttune.workloads.models.sources import Source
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
        ("model.layers.*.mlp", DOWN, True),
        ("re:language_model.model.layers.1.*", DOWN, True),
        ("re:.*experts.[0-9]+.down_proj", "model.layers.1.mlp.experts.down_proj", True),
        ("re:.*block_sparse_moe.*w1", "model.layers.1.mlp.experts.gate_up_proj", True),
        ("re:.*block_sparse_moe.gate", "model.layers.1.mlp.experts.gate_up_proj", False),
        ("re:(?!.*language_model)", "model.visual.blocks.0.attn.qkv", True),
        ("re:(?!.*language_model)", DOWN, False),
        ("model.layers.*.mlp.gate", "model.layers.1.mlp.gate_proj", False),
        ("model.layers.1", "model.layers.10.mlp.down_proj", False),
        ("model.layers.1", "model.vision_tower.encoder.layers.1.mlp.fc1", False),
        ("mlp.gate", "model.layers.1.mlp.gate_proj", False),
        ("re:.*mlp.gate$", "model.layers.1.mlp.gate_proj", False),
    ],
)
@pytest.mark.parametrize("key", ["ignore", "modules_to_not_convert"])
def test_an_entry_names_layers(key, entry, name, is_ignored):
    quantization = Quantization(Source("model", {"quantization_config": {key: [entry]}}))
    assert (quantization.format_of(name) is None) == is_ignored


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
