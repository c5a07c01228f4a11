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
