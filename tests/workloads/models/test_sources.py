import json

import pytest

from lttune.errors import CacheWarning, FileError
from lttune.workloads.models import model_layers
from tests.workloads.models.test_headers import CONFIG, LAYERS, weights
from tests.workloads.models.test_models import TINY, TINY_LAYERS


def test_of_a_known_model_the_config_alone_is_fetched(hub):
    hub.files = {"config.json": TINY.encode(), "model.safetensors": weights()}
    assert model_layers("owner/model") == TINY_LAYERS
    assert not any("safetensors" in path for path in hub.requests)


def test_of_an_unknown_model_the_headers_are_fetched_too(in_process, hub):
    hub.files = {"config.json": json.dumps(CONFIG).encode(), "model.safetensors": weights()}
    with pytest.warns(CacheWarning, match="names and shapes of its weights"):
        assert set(model_layers("owner/model")) == LAYERS
    assert hub.sent_bytes < len(weights()) / 4


def test_a_local_folder_comes_before_the_hub(hub, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "owner/model").mkdir(parents=True)
    (tmp_path / "owner/model/config.json").write_text(TINY)
    assert model_layers("owner/model") == TINY_LAYERS
    assert hub.requests == []


def test_a_name_that_is_nowhere_is_refused(hub):
    with pytest.raises(FileError, match=r"owner/typo is no file or folder, .* from the hub"):
        model_layers("owner/typo")
