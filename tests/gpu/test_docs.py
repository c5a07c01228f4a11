import re

import pytest

from tests.manual import PROGRAMS


@pytest.mark.filterwarnings("ignore:the timings of .* were erratic")  # Tests may share the GPU.
@pytest.mark.parametrize("name", PROGRAMS)
def test_an_example_runs_as_pasted(name, torch, tmp_path, monkeypatch):
    if model := re.search(r'^name = "(.*)"', PROGRAMS[name], re.M):
        try:
            pytest.importorskip("transformers").AutoConfig.from_pretrained(model[1])
        except OSError:
            pytest.skip(f"{model[1]} cannot be downloaded")
    monkeypatch.chdir(tmp_path)
    exec(PROGRAMS[name], made := {})
    torch.cuda.synchronize()
    if (y := made.get("y")) is not None:
        floats = y.float() if isinstance(y, torch.Tensor) else y.get().astype("float32")
        assert 0 < float(abs(floats).max()) < float("inf")
