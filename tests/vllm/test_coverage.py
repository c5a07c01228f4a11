"""What the log says of a model that real vLLM's loader has read. The layers stay on the CPU."""

import json
from importlib.util import find_spec

import pytest

from benchmarks.runtimes.vllm_engine import w8a8
from lttune.cache.entry import Origin, Source
from lttune.core.plan import KernelPlan
from lttune.errors import CacheWarning
from tests.cache.samples import entry, write_cache
from tests.dry_gpu import A100, H100, DryGpu

pytestmark = pytest.mark.skipif(not find_spec("vllm"), reason="needs vLLM")
SIZES = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2, "vocab_size": 128}
HEADS = {"num_attention_heads": 2, "num_key_value_heads": 1}
QKV, OUT, GATE_UP, DOWN = LAYERS = (256, 512), (256, 256), (256, 1024), (512, 256)
INT8 = "gemm_dequant", "int8", "bfloat16", "constant_weights"
FP8 = "gemm", "float8_e4m3fn", "bfloat16", "row_scales"


@pytest.fixture
def saved(torch, tmp_path):
    def save(form, **options):
        from transformers import LlamaConfig, LlamaForCausalLM

        import lttune.torch

        model, folder = LlamaForCausalLM(LlamaConfig(**SIZES, **HEADS)).bfloat16(), tmp_path / form
        if form == "int8":
            lttune.torch.save(lttune.torch.convert(model, rotate=False, **options), folder)
            return folder
        model.save_pretrained(folder)
        if form == "fp8":
            config = json.loads((folder / "config.json").read_text())
            config["quantization_config"] = w8a8("fp8")
            (folder / "config.json").write_text(json.dumps(config))
        return folder

    return save


@pytest.fixture
def load(plugin, monkeypatch, tmp_path):
    """One worker, with the CPU in its GPU's place."""
    from vllm import config, distributed
    from vllm.model_executor.model_loader import get_model
    from vllm.platforms import current_platform

    DryGpu(monkeypatch)
    attention = "vllm.v1.attention.backends.triton_attn.TritonAttentionBackend"
    monkeypatch.setattr(current_platform, "get_attn_backend_cls", lambda *_, **__: attention)
    monkeypatch.setattr(current_platform, "get_device_name", lambda *_: H100.name)
    # Where this is true, the layers around ours look for vLLM's compiled operators.
    monkeypatch.setattr(current_platform, "is_cuda_alike", lambda: False)

    def load_model(folder, load_format="auto", runner="auto", **variables):
        plugin(**variables)
        whole = config.VllmConfig(
            model_config=config.ModelConfig(
                str(folder), skip_tokenizer_init=True, enforce_eager=True, runner=runner
            ),
            device_config=config.DeviceConfig("cpu"),
            load_config=config.LoadConfig(load_format=load_format),
        )
        with config.set_current_vllm_config(whole):
            distributed.init_distributed_environment(1, 0, f"file://{tmp_path}/ranks", 0, "gloo")
            distributed.initialize_model_parallel(backend="gloo")
            return get_model(vllm_config=whole)

    yield load_model
    distributed.destroy_model_parallel()
    distributed.destroy_distributed_environment()


def cache_of(tmp_path, layers, kind=INT8, gpu=H100, m=16):
    plan, origin = KernelPlan.of("plain", tile_m=64, tile_n=64), Origin(Source.MEASURED, gpu.name)
    rows = [entry(m, k, n, kind=kind, plan=plan, origin=origin) for k, n in layers]
    return str(write_cache(tmp_path / "cache.csv", rows))


@pytest.mark.parametrize(
    ("layers", "kind", "level", "tuned"),
    [
        (LAYERS, INT8, "INFO", 8),
        ([QKV, DOWN, (64, 64)], INT8, "WARNING", 4),
        (LAYERS, ("gemm", "int8", "int32", ""), "WARNING", 0),
    ],
)
def test_one_line_counts_the_tuned_layers(load, saved, said, tmp_path, layers, kind, level, tuned):
    cache = cache_of(tmp_path, layers, kind)
    load(saved("int8"), LTTUNE_CACHE=cache)
    ((found, line),) = said()
    assert found == level
    assert line.startswith(
        f"8 W8A8 linear layers run on lttune, of 8 in the model; {tuned} have tuned rows in {cache}"
    )


def test_another_gpus_rows_do_not_count(load, saved, said, tmp_path):
    with pytest.warns(CacheWarning, match="A100"):
        load(saved("int8"), LTTUNE_CACHE=cache_of(tmp_path, LAYERS, gpu=A100))
    assert "; 0 have tuned rows" in said()[-1][1]


def test_a_loaded_layer_gives_the_checkpoints_product(torch, load, saved, said):
    from safetensors.torch import load_file

    folder = saved("int8", skip=["*.down_proj"])
    model = load(folder, VLLM_PLUGINS="lttune")
    line = "6 W8A8 linear layers run on lttune, of 8 in the model; 0 have tuned rows"
    assert said() == [("INFO", f"{line}, as LTTUNE_CACHE is not set")]

    stored, x = load_file(folder / "model.safetensors"), torch.randn(5, 256)
    names = [f"model.layers.1.self_attn.{part}_proj.weight" for part in "qkv"]
    expected = x @ torch.cat([stored[n] * stored[f"{n}_scale"].float() for n in names]).T
    layer = model.model.layers[1].self_attn.qkv_proj
    found = layer.quant_method.apply(layer, x)
    assert (found - expected).norm() < 0.02 * expected.norm()


def test_fp8_layers_count_only_where_tuned(load, saved, said, tmp_path):
    load(saved("fp8"), "dummy", LTTUNE_CACHE=cache_of(tmp_path, [OUT], FP8))
    ((level, line),) = said()
    assert level == "WARNING"
    assert line.startswith("2 W8A8 linear layers run on lttune, of 8 in the model; 2 have tuned")


@pytest.mark.parametrize(
    ("form", "variables", "cause"),
    [
        ("float", {}, "(bfloat16)"),
        ("fp8", {}, "lttune tune --dtype fp8"),
        ("fp8", {"VLLM_BATCH_INVARIANT": "1"}, "VLLM_BATCH_INVARIANT is set"),
        ("int8", {"VLLM_DISABLED_KERNELS": "LttuneInt8Kernel"}, "VLLM_DISABLED_KERNELS"),
        ("int8", {"capability": (7, 5)}, "needs sm_80"),
    ],
)
def test_a_model_that_runs_without_it_is_an_error(load, saved, said, form, variables, cause):
    load(saved(form), "dummy", VLLM_PLUGINS="lttune", **variables)
    level, last = said()[-1]
    assert level == "ERROR"
    assert "lttune is OFF" in last
    assert cause in str(said())


@pytest.mark.parametrize("given", [{}, {"runner": "draft", "VLLM_PLUGINS": "lttune"}])
def test_nothing_is_said_unasked_or_of_a_float_draft_model(load, saved, said, given):
    load(saved("float"), **given)
    assert said() == []
