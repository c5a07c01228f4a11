import pytest

from benchmarks.runtimes.vllm_settings import LOOPBACK


@pytest.fixture(autouse=True)
def loopback(monkeypatch):
    for name, value in LOOPBACK.items():
        monkeypatch.setenv(name, value)
