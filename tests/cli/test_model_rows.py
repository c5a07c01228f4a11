"""Which problems `lttune tune --model` asks for."""

import json
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from lttune.cli import main
from lttune.core.dtypes import FP8
from lttune.tuning.sweep import problems_in
from tests.workloads.models.test_quantization import compressed, group

SIZES = {"hidden_size": 64, "intermediate_size": 160, "num_attention_heads": 4}
LLAMA = {"model_type": "llama", "num_hidden_layers": 1, "num_key_value_heads": 2, **SIZES}
JOINED, APART = {(64, 128), (64, 64), (64, 320), (160, 64)}, {(64, 32), (64, 160)}
SUMS, LAYERS = ("gemm", "int8", ""), ("gemm_dequant", "int8", "constant_weights")


@pytest.fixture
def asked(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)

    def ask(flags, **fields):
        found = {}

        def note(request, _output, options):
            for p in problems_in(request, options):
                found.setdefault((p.op, p.dtype, p.variant), set()).add((p.k, p.n))
            raise SystemExit(0)  # What follows needs a GPU.

        Path("config.json").write_text(json.dumps(LLAMA | fields))
        monkeypatch.setattr(sys.modules["lttune.cli.tune"], "open_sweep", note)
        assert CliRunner().invoke(main, ["tune", *flags.split()]).exit_code == 0
        return found

    return ask


@pytest.mark.parametrize(
    ("flags", "wanted"),
    [
        ("", {SUMS: JOINED, LAYERS: JOINED | APART}),
        ("--op gemm", {SUMS: JOINED}),
        ("--no-constant-weights", {SUMS: JOINED, ("gemm_dequant", "int8", ""): JOINED}),
        ("--tp 2 --op gemm_dequant", {LAYERS: {(64, 64), (32, 64), (64, 160), (80, 64)}}),
    ],
)
def test_a_model_gets_the_rows_that_its_layers_use(asked, flags, wanted):
    assert asked(f"--model config.json {flags}") == wanted


def test_an_fp8_checkpoint_gets_rows_for_pytorch_the_plug_in_and_the_flag(asked):
    found = asked("--model config.json", quantization_config=compressed(group("float")))
    early, plain = (("gemm", FP8, f"{kind}row_scales") for kind in ("constant_weights_", ""))
    assert found == {early: JOINED | APART, plain: JOINED, LAYERS: JOINED}


def test_a_float_model_in_fp8_gets_rows_for_calls_with_and_without_constant_weights(asked):
    found = asked("--model config.json --dtype fp8")
    assert found == {("gemm", FP8, "constant_weights"): JOINED | APART, ("gemm", FP8, ""): JOINED}


def test_without_a_model_weights_are_not_taken_to_be_constant(asked):
    assert asked("--k 64 --n 8") == {SUMS: {(64, 8)}, ("gemm_dequant", "int8", ""): {(64, 8)}}
