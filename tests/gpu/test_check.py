import json

import pytest
from click.testing import CliRunner

from lttune.cli import main

pytest.importorskip("torch")
pytest.importorskip("transformers")


def test_check_measures_accuracy_as_on_the_cpu_and_times_each_side(
    gpu, torch, tmp_path, monkeypatch
):
    from lttune.check import checking, speed
    from tests.check.models import VOCABULARY, saved
    from tests.torch.models import tiny

    # All its layers have one shape, so that few kernels are compiled.
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_key_value_heads": 4}
    folder = saved(tiny(vocab_size=len(VOCABULARY), **sizes).bfloat16(), tmp_path)
    command = ["check", folder, "--tokens", "127", "--json"]
    result = CliRunner().invoke(main, command, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    found = json.loads(result.stdout)
    assert (found["gpu"], [row["m"] for row in found["speed"]]) == (gpu.name, list(speed.MS))
    has_fp8 = not any(note.startswith("fp8 is not timed") for note in found["notes"])
    assert has_fp8 or torch.cuda.get_device_capability() != (9, 0), found["notes"]
    for row in found["speed"]:
        assert row["bf16_us"] > 0 and row["int8_us"] > 0 and bool(row["fp8_us"]) == has_fp8
    assert len(found["costs"]) == 14

    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    for name, on_cpu in checking.check(folder, most_tokens=127).accuracy.items():
        assert found["accuracy"][name]["kl"] == pytest.approx(on_cpu.kl, rel=0.2)


def test_the_fp8_side_computes_the_layer(torch):
    from lttune.check import speed

    if reason := speed.why_no_fp8([speed.Shape(128, 128, True)]):
        pytest.skip(reason)
    layer = torch.nn.Linear(128, 256, device="cuda", dtype=torch.bfloat16).requires_grad_(False)
    x = torch.randn(5, 128, device="cuda", dtype=torch.bfloat16)
    assert (speed.fp8_layer(layer)(x) - layer(x)).norm() < 0.08 * layer(x).norm()
