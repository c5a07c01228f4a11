"""What the plug-in does before it meets vLLM. These need none."""

import subprocess
import sys

import pytest

import lttune.vllm


def test_unless_asked_for_it_loads_only_the_flag():
    program = "import sys, lttune.vllm; lttune.vllm.register(); print(*sorted(sys.modules))"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    ours = {name for name in loaded if name.startswith("lttune.")}
    assert all(name.startswith(("lttune.core", "lttune.errors", "lttune.vllm")) for name in ours)
    assert "lttune.vllm.hooks" not in ours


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
    (text,) = (text for level, text in said() if level == "ERROR")
    assert "lttune is OFF" in text
    assert message in text
