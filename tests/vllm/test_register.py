"""What the plug-in does before it meets vLLM. These need none."""

import subprocess
import sys

import pytest

import lttune.vllm


def test_unless_asked_for_it_imports_nothing(monkeypatch):
    monkeypatch.delenv("LTTUNE_CACHE", raising=False)
    monkeypatch.setenv("VLLM_PLUGINS", "another")
    program = "import sys, lttune.vllm; lttune.vllm.register(); print(*sorted(sys.modules))"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    ours = [name for name in loaded if name.startswith(("lttune", "torch", "vllm", "numpy"))]
    assert ours == ["lttune", "lttune.errors", "lttune.vllm"]


@pytest.mark.parametrize(
    ("variable", "value", "message"),
    [
        ("LTTUNE_CACHE", "mistyped.csv", "mistyped.csv"),
        ("VLLM_PLUGINS", "another, lttune", "cannot attach to this vLLM"),
    ],
)
def test_what_it_cannot_serve_is_one_loud_error(monkeypatch, said, variable, value, message):
    pytest.importorskip("torch")
    monkeypatch.setenv(variable, value)
    monkeypatch.setitem(sys.modules, "vllm.model_executor.kernels.linear", None)
    monkeypatch.delitem(sys.modules, "lttune.vllm.hooks", raising=False)
    lttune.vllm.register()
    ((level, text),) = said()
    assert level == "ERROR"
    assert "lttune is OFF" in text
    assert message in text
