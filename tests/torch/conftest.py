import importlib.util

import pytest

if not importlib.util.find_spec("torch"):
    collect_ignore_glob = ["*"]


@pytest.fixture(autouse=True)
def inference():
    import torch

    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.fixture
def gemms(monkeypatch):
    """The (K, N) of each GEMM that runs."""
    from lttune.torch import plain

    shapes, real = [], plain.gemm_dequant

    def noting(x, weight, *terms):
        shapes.append(tuple(weight.shape[::-1]))
        return real(x, weight, *terms)

    monkeypatch.setattr(plain, "gemm_dequant", noting)
    return shapes
