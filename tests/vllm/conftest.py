import logging

import pytest

from benchmarks.runtimes.vllm_settings import LOOPBACK


@pytest.fixture(autouse=True)
def environment(monkeypatch, tmp_path):
    """lttune sets the variable for Ray, which this undoes."""
    for name, value in (LOOPBACK | {"VLLM_RAY_EXTRA_ENV_VAR_PREFIXES_TO_COPY": ""}).items():
        monkeypatch.setenv(name, value)
    for name in "LTTUNE_CACHE", "LTTUNE_SKIP":
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "caches"))
    monkeypatch.setenv("LTTUNE_TUNE_SECONDS", "0")


@pytest.fixture
def said(monkeypatch, caplog):
    """The level and text of each line that the plug-in has logged."""
    caplog.set_level(logging.INFO, "vllm.lttune")
    log = logging.getLogger("vllm.lttune")
    monkeypatch.setattr(log, "handlers", [caplog.handler])
    monkeypatch.setattr(log, "propagate", False)
    return lambda: [(r.levelname, r.getMessage()) for r in caplog.records if r.name == log.name]


@pytest.fixture
def torch():
    import torch

    torch.manual_seed(0)
    return torch


@pytest.fixture
def worker(monkeypatch, tmp_path):
    from tests.vllm.worker import Worker

    yield (made := Worker(monkeypatch, tmp_path))
    made.close()
