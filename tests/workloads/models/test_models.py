import json
import subprocess
import sys

import pytest

from lttune.errors import ArgumentError, FileError
from lttune.workloads.models import model_layers, preset_names
from lttune.workloads.models.sources import MAX_CONFIG_BYTES

TINY = json.dumps(
    {"model_type": "llama", "hidden_size": 64, "intermediate_size": 100, "num_attention_heads": 8}
)
TINY_LAYERS = [(64, 192), (64, 64), (64, 200), (100, 64)]


@pytest.mark.parametrize(
    ("name", "tp", "layers"),
    [
        ("llama-3.1-8b", 1, [(4096, 6144), (4096, 4096), (4096, 28672), (14336, 4096)]),
        ("llama-3.1-405b", 8, [(16384, 2560), (2048, 16384), (16384, 13312), (6656, 16384)]),
        ("qwen2-1.5b", 1, [(1536, 2048), (1536, 1536), (1536, 17920), (8960, 1536)]),
        ("Qwen2-7B", 1, [(3584, 4608), (3584, 3584), (3584, 37888), (18944, 3584)]),
    ],
)
def test_presets_equal_paddles(name, tp, layers):
    assert model_layers(name, tp) == layers


def test_the_405b_as_published_has_half_the_kv_heads():
    assert model_layers("llama-3.1-405b-kv8", 8)[0] == (16384, (16 + 1 + 1) * 128)


def test_a_preset_imports_no_framework():
    program = (
        "import sys; from lttune.cli import main; "
        "main('shapes --model gemma-3-27b --separate --tp 2'.split(), standalone_mode=False); "
        "assert not {'torch', 'transformers', 'huggingface_hub'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", program], check=True, capture_output=True)


def test_with_more_gpus_than_kv_heads_each_has_a_whole_one():
    assert model_layers("llama-3.1-8b", tp=16)[0] == (4096, (2 + 1 + 1) * 128)


def test_the_output_head_is_split_too():
    assert model_layers("llama-3.1-8b", tp=2, lm_head=True)[4:] == [(4096, 64128)]


@pytest.mark.parametrize(
    ("name", "tp", "message"),
    [
        ("llama", 1, "unknown model 'llama'; the presets are .*llama-3.1-8b"),
        ("someone/config.json", 1, "unknown model"),
        ("./someone/model", 1, "unknown model"),
        ("", 1, "unknown model"),
        ("falcon-7b", 2, "71 heads.*tp can be 1, 71$"),
        ("qwen2.5-14b", 5, "tp can be 1, 2, 4, 8$"),
        ("qwen2-7b", 8, "tp can be 1, 2, 4$"),
        ("qwen2-7b", 0, "cannot be split 0 ways"),
    ],
)
def test_a_refusal_lists_the_choices(name, tp, message):
    with pytest.raises(ArgumentError, match=message):
        model_layers(name, tp)


@pytest.mark.parametrize("name", preset_names())
def test_every_preset_is_complete(name):
    layers = model_layers(name, lm_head=True)
    assert layers[0][0] == layers[-1][0] and layers[-1][1] > 30_000


@pytest.mark.parametrize("name", ["gpt2", "gpt2/config.json"])
@pytest.mark.parametrize("start", ["", "\ufeff"])
def test_a_file_or_folder_is_read_and_comes_before_a_preset(tmp_path, monkeypatch, name, start):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "gpt2").mkdir()
    assert model_layers("gpt2")[0] == (768, 2304)
    (tmp_path / "gpt2/config.json").write_text(start + TINY, encoding="utf-8")
    assert model_layers(name) == TINY_LAYERS


def test_tp_must_divide_the_mlp_too(tmp_path):
    (tmp_path / "config.json").write_text(TINY)
    with pytest.raises(ArgumentError, match=r"tp can be 1, 2, 4$"):
        model_layers(str(tmp_path), 8)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        pytest.param(None, "has no config.json", id="absent"),
        pytest.param(b"", "not valid JSON at line 1", id="empty"),
        pytest.param(b'{\n"a": 1\n"b": 2}', "config.json: .* line 3, column 1", id="no comma"),
        pytest.param(b"\x80\x81\x82", "not JSON text", id="binary"),
        pytest.param(b"[" * 100_000, "JSON", id="deep"),
        pytest.param(b" " * (MAX_CONFIG_BYTES + 1), "too large", id="weights"),
        pytest.param(b"[]", "no model_type", id="list"),
    ],
)
def test_a_file_that_is_no_config_is_refused(tmp_path, content, message):
    if content is not None:
        (tmp_path / "config.json").write_bytes(content)
    with pytest.raises(FileError, match=message):
        model_layers(str(tmp_path))
