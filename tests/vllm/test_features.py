"""The flag beside vLLM's other features."""

import json
import subprocess
import sys

import pytest

pytest.importorskip("vllm")
from vllm.config import LoRAConfig

from lttune.errors import Error
from lttune.vllm import experts
from lttune.vllm.products import layers_of
from tests.vllm import ranks
from tests.vllm.checkpoints import float_model, save


def test_two_ranks_share_a_model(tmp_path):
    for name, (family, form, options, _) in ranks.CASES.items():
        save(ranks.model_of(family), tmp_path / name, form, **options)
    command = [sys.executable, "-m", ranks.__name__, str(tmp_path)]
    with subprocess.Popen([*command, "0"]) as first:
        try:
            subprocess.run([*command, "1"], check=True, timeout=600)
            assert first.wait(60) == 0
        finally:
            first.kill()
    for rank in 0, 1:
        found = json.loads((tmp_path / f"{rank}.json").read_text())
        assert "leaves each GPU 128 inputs" in found.pop("wide rotation")
        for name, (error, layers) in found.items():
            assert 0 < error < (0.07 if "fp8" in name or "int8" in name else 0.02), name
            assert layers == (4 if name == "pipeline" else 6 if "experts" in name else 8), name


def test_with_lora_experts_stay_vllms(worker, tmp_path, said, monkeypatch):
    from vllm.model_executor.layers.fused_moe import UnquantizedFusedMoEMethod
    from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts

    # These ask the GPU, and make a kernel for it.
    monkeypatch.setattr(TritonExperts, "_supports_current_device", staticmethod(lambda: True))
    monkeypatch.setattr(UnquantizedFusedMoEMethod, "process_weights_after_loading", lambda *_: None)
    folder, parts = save(float_model("qwen3_moe"), tmp_path), {"lora_config": LoRAConfig()}
    assert len(layers_of(worker.load(folder, "lttune", parts=parts))) == 4
    assert ("WARNING", "lttune leaves experts to vLLM's own kernel: LoRA is enabled") in said()


def test_rotated_experts_are_never_left_to_vllm(worker, tmp_path, monkeypatch):
    monkeypatch.setattr(experts, "MAX_GROUPS", 2)
    with pytest.raises(
        Error, match=r"only lttune runs the rotated .*experts, but a GPU has over 2"
    ):
        worker.load(save(float_model("qwen3_moe"), tmp_path, "int8"))
