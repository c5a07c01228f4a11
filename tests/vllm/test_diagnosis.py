from importlib.util import find_spec

import pytest

from lttune.vllm.diagnosis import diagnose_vllm


@pytest.mark.skipif(not find_spec("vllm"), reason="needs vLLM")
def test_the_plugin_can_attach_to_the_installed_vllm():
    finding = diagnose_vllm()
    assert finding.ok, finding.detail
    assert "the plug-in can attach" in finding.detail


@pytest.mark.parametrize(
    ("source", "variables", "cause"),
    [
        ("print('a line of its log')", {}, "cannot attach to this vLLM (ModuleNotFoundError"),
        ("import os; os._exit(9)", {}, "status 9"),
        ("", {"VLLM_PLUGINS": "another"}, "add lttune"),
    ],
)
def test_another_vllm_is_named_with_the_cause(monkeypatch, tmp_path, source, variables, cause):
    pytest.importorskip("torch")
    (tmp_path / "vllm.py").write_text(source)
    (tmp_path / "vllm-9.0.dist-info").mkdir()
    (tmp_path / "vllm-9.0.dist-info/METADATA").write_text("Name: vllm\nVersion: 9.0\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    finding = diagnose_vllm()
    assert not finding.ok
    assert finding.detail.startswith("9.0; ")
    assert cause in finding.detail
