"""The real child process. Each one takes seconds to import transformers, so there are few."""

import sys

import pytest

from lttune.errors import CacheWarning, FileError, SetupError
from lttune.workloads.models import building
from tests.workloads.models.test_families import DENSE, GATED, GQA


@pytest.mark.slow
def test_a_models_own_code_is_never_run(layers, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [path for path in sys.path if path])
    for name in "own.py", "transformers.py":
        (tmp_path / name).write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    auto_map = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    fields = {**DENSE, "auto_map": auto_map, "trust_remote_code": True}
    with pytest.warns(CacheWarning, match="code of its own, which is never run"):
        assert layers("granite", fields) == GQA + GATED
    assert not (tmp_path / "ran").exists()


@pytest.mark.slow
def test_a_backbone_is_not_fetched(layers, hub):
    with pytest.raises(FileError, match="offline mode"):
        layers("dpt", {"backbone": "someone/backbone"})
    assert hub.requests == []


def test_an_absurd_count_of_blocks_is_refused_by_name(layers):
    with pytest.raises(FileError, match="num_hidden_layers is 1000000000; the limit is 4096"):
        layers("llava", {"vision_config": {"num_hidden_layers": 10**9}})


def test_a_build_ends_at_the_time_limit(layers, monkeypatch):
    monkeypatch.setattr(building, "MAX_CPU_SECONDS", 1)
    with pytest.raises(FileError, match="did not build it within 1 s"):
        layers("resnet", {"depths": [10**9] * 4})


def test_a_missing_extra_is_named(layers, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(SetupError, match=r"needs transformers: .*lttune\[transformers\]"):
        layers("granite", DENSE)
    fields = {"text_config": {"model_type": "llama", **DENSE}, "vision_config": {}}
    with pytest.warns(CacheWarning, match=r"left out the towers.*lttune\[transformers\]"):
        assert layers("llava", fields) == GQA + GATED
