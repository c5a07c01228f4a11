import json
import threading

import pytest

from lttune.workloads import models
from lttune.workloads.models.building import read_model
from tests.workloads.models.hub import Hub


@pytest.fixture
def layers(tmp_path):
    def read(model_type, fields, **options):
        (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type, **fields}))
        return models.model_layers(str(tmp_path), **options)

    return read


@pytest.fixture
def in_process(monkeypatch):
    """Build models here, offline, and so import transformers once and not for every test."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr(models, "built_model", read_model)


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """Point the hub's client, here and in child processes, at a server of our own."""
    from huggingface_hub import constants, hf_api

    with Hub() as server:
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
        monkeypatch.setattr(hf_api.api, "endpoint", server.url)
        template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
        for name, value in {
            "ENDPOINT": server.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": template,
            "HF_HUB_CACHE": str(tmp_path / "hub"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }.items():
            monkeypatch.setattr(constants, name, value)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()
