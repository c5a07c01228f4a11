import importlib.util

import pytest

if not importlib.util.find_spec("torch"):
    collect_ignore_glob = ["*"]


@pytest.fixture(autouse=True)
def inference():
    import torch

    torch.manual_seed(0)
    torch.compiler.reset()  # Each function may be compiled only so often.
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


@pytest.fixture
def calls(monkeypatch):
    """For each GEMM that runs: its N, whether it has a norm, and its gate."""
    from lttune.torch import plain

    seen, real = [], plain.linear

    def noting(x, weight, prologue, epilogue):
        seen.append((len(weight.w), prologue.norm_weight is not None, epilogue.gate))
        return real(x, weight, prologue, epilogue)

    monkeypatch.setattr(plain, "linear", noting)
    return seen
