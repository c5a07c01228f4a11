import pytest
import torch
from torch import nn

import lttune
from lttune.cache.lookup import Cache
from lttune.runtime import explaining
from lttune.torch import Int8Linear, convert, tune, warm_up
from lttune.tuning import api
from tests.torch.models import tiny

JOINED = [(64, 64), (64, 128), (64, 176), (88, 64)]


def test_tune_warm_up_and_explain_see_the_joined_shapes(monkeypatch, tmp_path, gemms):
    model, tuned = convert(tiny(), fuse=True), []
    warm_up(model, [3])
    assert sorted(gemms) == JOINED

    monkeypatch.setattr(explaining, "explain", lambda *shape, **_: shape)
    attention = model.model.layers[0].self_attn
    assert attention.k_proj.explain(3) == (3, 64, 128)

    monkeypatch.setattr(api, "tune", lambda shapes, **_: tuned.extend(shapes) or Cache([]))
    tune(model, tmp_path / "cache.csv", m=[3])
    assert sorted(tuned) == [(3, k, n) for k, n in JOINED]
    assert attention.k_proj.cache == str(tmp_path / "cache.csv")


def test_the_activations_are_the_models_floats_or_else_bfloat16(monkeypatch, tmp_path):
    seen = []
    monkeypatch.setattr(api, "tune", lambda _, out_dtype, **__: seen.append(out_dtype) or Cache([]))
    bare = Int8Linear(torch.ones(8, 8, dtype=torch.int8), torch.ones(8), torch.ones(8))
    for model in bare, convert(nn.Linear(8, 8).half()), convert(tiny().float()):
        tune(model, tmp_path / "cache.csv", m=[1])
    assert seen == [torch.bfloat16, torch.float16, torch.float32]


def test_misuse_says_what_to_do(tmp_path):
    with pytest.raises(lttune.Error, match="convert first"):
        tune(nn.Linear(8, 8), tmp_path / "cache.csv")
