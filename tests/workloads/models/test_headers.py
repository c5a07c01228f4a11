import json

import numpy as np
import pytest
from safetensors.numpy import save

from lttune.errors import ArgumentError, CacheWarning, FileError
from lttune.workloads.models import model_layers

pytestmark = pytest.mark.usefixtures("in_process")

SHAPES = {
    "model.embed_tokens.weight": (5000, 64),
    "model.norm.weight": (64,),
    "model.patches.weight": (64, 3, 4, 4),
    "model.layers.0.attn.q_proj.weight": (80, 64),
    "model.layers.0.attn.q_proj.weight_scale": (80, 2),
    "model.layers.0.attn.k_proj.weight": (16, 64),
    "model.layers.0.attn.v_proj.weight": (16, 64),
    "model.layers.0.attn.c_proj.weight": (80, 64),
    "model.layers.0.attn.c_proj.bias": (64,),
    "model.layers.0.mlp.gate.weight": (2, 64),
    **{f"model.layers.0.mlp.experts.{i}.w{j}.weight": (20, 64) for i in (0, 1) for j in (1, 3)},
    "model.layers.1.mlp.experts.gate_up_proj": (2, 64, 48),
    "model.layers.1.mlp.experts.down_proj": (2, 64, 24),
}
LAYERS = {(64, 112), (80, 64), (64, 40), (64, 48), (24, 64)}
CONFIG = {"model_type": "new", "hidden_size": 64}


def weights(shapes=SHAPES, dtype=np.float16):
    return save({name: np.zeros(shape, dtype) for name, shape in shapes.items()})


def test_headers_serve_where_transformers_does_not(layers, tmp_path):
    (tmp_path / "model.safetensors").write_bytes(weights())
    with pytest.warns(CacheWarning, match="told by the names and shapes of its weights"):
        assert set(layers("new", CONFIG)) == LAYERS
        assert set(layers("new", CONFIG, lm_head=True)) == {*LAYERS, (64, 5000)}
        assert {(64, 80), (64, 16), (64, 20)} < set(layers("new", CONFIG, separate=True))
        with pytest.raises(ArgumentError, match="do not say how it is split"):
            layers("new", CONFIG, tp=2)


def test_without_a_config_stacked_experts_are_named_and_not_guessed(tmp_path):
    (tmp_path / "model.safetensors").write_bytes(weights())
    with pytest.warns(CacheWarning) as warned:
        assert set(model_layers(str(tmp_path))) == {(64, 112), (80, 64), (64, 40)}
    assert "experts.gate_up_proj" in str(warned[-1].message)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        pytest.param(weights()[:-1], "damaged or incomplete", id="cut"),
        pytest.param(b"version https://git-lfs", "damaged or incomplete", id="pointer"),
        pytest.param(weights({"up.qweight": (8, 96)}, np.int32), "packed into I32", id="GPTQ"),
        pytest.param(weights({"up.weight": (3072, 1)}, np.uint8), "packed into U8", id="4 bits"),
    ],
)
def test_weights_that_hide_their_shapes_are_refused(layers, tmp_path, content, message):
    (tmp_path / "model.safetensors").write_bytes(content)
    with pytest.raises(FileError, match=message):
        layers("new", CONFIG)


def test_a_missing_shard_is_noticed(layers, tmp_path):
    (tmp_path / "1.safetensors").write_bytes(weights())
    index = {"weight_map": {"a": "1.safetensors", "b": "2.safetensors"}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(FileError, match=r"cannot read .*2\.safetensors"):
        layers("new", CONFIG)
