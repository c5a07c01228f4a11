import pytest

from tests.dry_gpu import DryGpu


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def dry(monkeypatch, torch):
    gpu = DryGpu(monkeypatch)
    gpu.use_cpu_tensors(monkeypatch, torch)
    return gpu


@pytest.fixture
def int8(torch):
    return lambda *shape: torch.zeros(shape, dtype=torch.int8)
