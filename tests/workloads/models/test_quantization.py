import json
from contextlib import suppress

import pytest

from lttune.core.dtypes import FP8
from lttune.errors import ArgumentError, CacheWarning, FileError
from lttune.workloads.models.family_layers import family_model
from lttune.workloads.models.quantization import Quantization
from lttune.workloads.models.sources import Source
from lttune.workloads.request import Request
from tests.workloads.models.test_families import DENSE, EXPERT, GATED, GQA, MOE

INT8, TENSOR, ROW = ("int8", ""), (FP8, ""), (FP8, "row_scales")
LLAMA = {"model_type": "llama", "num_hidden_layers": 2, **DENSE}
MLP, ATTENTION = "re:.*mlp.*", "re:.*self_attn.*"


def group(kind="int", weights="channel", inputs="token", targets=("Linear",), bits=8, **more):
    activations = {"type": kind.removeprefix("lttune-"), "num_bits": 8, "strategy": inputs}
    return {
        "targets": targets,
        "weights": {"type": kind, "num_bits": bits, "strategy": weights, **more},
        "input_activations": activations if inputs else None,
    }


def compressed(*groups, **more):
    named = {f"group_{i}": one for i, one in enumerate(groups)}
    return {"quant_method": "compressed-tensors", "config_groups": named, **more}


def quark(dtype, scheme="per_tensor"):
    tensor = {"dtype": dtype, "qscheme": scheme}
    return {"weight": tensor, "input_tensors": tensor}


def torchao(name, **data):
    config = {"_type": f"{name}Config", "_data": data}
    return {"quant_method": "torchao", "quant_type": {"default": config}}


def alike(form, layers=GQA + GATED):
    return [(*layer, *form) for layer in layers]


@pytest.fixture
def rows(tmp_path):
    def read(section, model=LLAMA, **flags):
        config = {**model, "quantization_config": section}
        (tmp_path / "config.json").write_text(json.dumps(config))
        shapes = Request([1], model=str(tmp_path), **flags).shapes()
        return [(shape.k, shape.n, shape.dtype, shape.variant) for shape in shapes]

    return read


RUNNABLE = [
    (None, INT8),
    (compressed(kv_cache_scheme={"num_bits": 8}), INT8),
    (compressed(group()), INT8),
    (compressed(group(bits=8.0)), INT8),
    (compressed(group("lttune-int", rotation_block=64)), INT8),
    (compressed(group("float", inputs=None)), INT8),
    (compressed(group("float", "block", "group")), INT8),
    ({"quant_method": "fp8", "weight_block_size": [128, 128]}, INT8),
    (compressed(group(weights="tensor", inputs="tensor")), INT8),
    (compressed(group("float")), ROW),
    (compressed(group("float", "tensor", "tensor")), TENSOR),
    (compressed(group("float"), group(bits=4, targets=["Embedding"])), ROW),
    ({"quant_method": "compressed-tensors", "config_groups": {"FP8_DYNAMIC": ["Linear"]}}, ROW),
    ({"quantization_config": compressed(group("float")), "sparsity_config": {}}, ROW),
    ({"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None}, TENSOR),
    ({"quant_method": "fbgemm_fp8"}, ROW),
    ({"quant_method": "modelopt", "quant_algo": "FP8"}, TENSOR),
    ({"quant_algo": "fp8_per_channel_per_token"}, ROW),
    ({"quant_method": "modelopt", "quant_algo": "W8A8_SQ_PER_CHANNEL"}, INT8),
    ({"quantization": {"quant_algo": None, "kv_cache_quant_algo": "FP8"}}, INT8),
    ({"quant_method": "quark", "global_quant_config": quark("fp8_e4m3")}, TENSOR),
    ({"quant_method": "quark", "global_quant_config": quark("fp8_e4m3", "per_channel")}, ROW),
    ({"quant_method": "quark", "global_quant_config": quark("int8")}, INT8),
    ({"quant_method": "torchao", "quant_type": "int8_dynamic_activation_int8_weight"}, INT8),
    (torchao("Float8DynamicActivationFloat8Weight"), TENSOR),
    (torchao("Float8DynamicActivationFloat8Weight", granularity=[{"_type": "PerRow"}] * 2), ROW),
    (
        torchao("Fqn", fqn_to_config={"_default": {"_type": "Int8DynamicActivationInt8Weight"}}),
        INT8,
    ),
]


@pytest.mark.parametrize(("section", "form"), RUNNABLE)
def test_the_checkpoint_picks_the_dtype_and_scales(rows, section, form):
    assert rows(section) == alike(form)


@pytest.mark.parametrize(
    "section", [{"quant_method": "fp8"}, compressed(group("float", inputs="tensor"))]
)
def test_one_scale_beside_many_runs_as_rows(rows, section):
    with pytest.warns(CacheWarning, match="leaves such layers to vLLM"):
        assert rows(section) == alike(ROW)


@pytest.mark.parametrize(
    ("section", "named"),
    [
        *(({"quant_method": name}, name) for name in ("awq", "gptq", "mxfp4", "torchao", "new")),
        ({"load_in_4bit": True}, "bitsandbytes"),
        ({"bits": 4, "group_size": 64}, "a method without a name"),
        (compressed(group(bits=4, weights="group", inputs=None)), "int4 weights and 16-bit"),
        (compressed(group(inputs=None)), "int8 weights and 16-bit"),
        (compressed(group(bits=4)), "int4 weights and int8"),
        (compressed(group("float", "group", "group")), "group scales"),
        (compressed(group(weights=None, group_size=128)), "group scales"),
        (compressed(group(symmetric=False)), "asymmetric weights"),
        (compressed(group(), sparsity_config={"format": "sparse-24-bitmask"}), "sparse-24"),
        (compressed(group(bits=4), group(targets=["Embedding"])), "int4"),
        ({"quant_method": "modelopt_fp4", "quant_algo": "NVFP4"}, "modelopt NVFP4"),
        ({"quant_method": "quark", "global_quant_config": quark("fp4")}, "quark with fp4"),
        (torchao("Int4WeightOnly"), "torchao Int4WeightOnly"),
    ],
)
def test_a_format_that_never_runs_is_refused_unless_a_dtype_is_given(rows, section, named):
    with pytest.raises(FileError, match=f"quantised as .*{named}.*--dtype int8"):
        rows(section)
    with pytest.warns(CacheWarning, match=named):
        assert rows(section, dtype="int8") == alike(INT8)


@pytest.mark.parametrize(
    ("flags", "form"),
    [
        ({"dtype": "int8"}, INT8),
        ({"dtype": "bf16"}, ("bfloat16", "")),
        ({"dtype": "fp8"}, ROW),
        ({"scales": "tensor"}, TENSOR),
        ({"bias": True}, (FP8, "row_scales_bias")),
    ],
)
def test_a_flag_wins(rows, flags, form):
    assert rows(compressed(group("float", targets=[MLP])), **flags) == alike(form, GATED)


def test_scales_are_for_the_fp8_layers(rows):
    mixed = compressed(group(), group("float", "tensor", "tensor", [MLP]))
    assert rows(mixed, scales="row") == alike(INT8, GQA) + alike(ROW, GATED)
    with pytest.raises(ArgumentError, match="need a float dtype"):
        rows(compressed(group()), scales="row")


@pytest.mark.parametrize(
    ("section", "expected"),
    [
        (compressed(group(targets=[MLP])), alike(INT8, GATED)),
        (compressed(group(targets=["model.layers.1.mlp.down_proj"])), alike(INT8, GATED[1:])),
        (compressed(group(), ignore=[ATTENTION]), alike(INT8, GATED)),
        (compressed(group("float", targets=[MLP]), group()), alike(INT8, GQA) + alike(ROW, GATED)),
        (
            compressed(group(targets=[MLP]), group("float", targets=["re:.*gate_proj"])),
            [(64, 96, *ROW), (64, 96, *INT8), (96, 64, *INT8)],
        ),
        (
            compressed(group(targets=[MLP]), group("float", targets=["re:.*1.mlp"])),
            alike(INT8, GATED) + alike(ROW, GATED),
        ),
        (
            {"quant_method": "quark", "layer_quant_config": {"*mlp*": quark("int8")}},
            alike(INT8, GATED),
        ),
        (
            {
                "quant_algo": "MIXED_PRECISION",
                "quantized_layers": {"model.layers.0.mlp.down_proj": {"quant_algo": "FP8"}},
            },
            alike(TENSOR, GATED[1:]),
        ),
    ],
)
def test_each_layer_has_its_own_format_or_none(rows, section, expected):
    assert rows(section) == expected


def test_layers_that_never_run_are_left_out_with_a_warning(rows):
    with pytest.warns(CacheWarning, match=r"left out .*int4.*mlp\.down_proj"):
        assert rows(compressed(group(), group(bits=4, targets=[MLP]))) == alike(INT8, GQA)


@pytest.mark.parametrize(
    "target", [r"re:.*experts\.\d+\.\w+_proj$", r"re:.*block_sparse_moe.*w[123]", "RoutedExperts"]
)
def test_experts_are_named_as_in_the_files(rows, target):
    model = {"model_type": "qwen3_moe", "head_dim": 8, "num_experts": 4, "moe_top_k": 2, **MOE}
    grouped = alike(("int8", "experts4"), EXPERT)
    assert rows(compressed(group(targets=[target])), model) == alike(INT8, EXPERT) + grouped
    assert rows(compressed(group("float", targets=[target])), model) == alike(ROW, EXPERT)


def test_a_pattern_for_mixtrals_router_spares_its_experts(rows):
    model, section = LLAMA | {"model_type": "mixtral"}, compressed(group("float"))
    assert rows(section | {"ignore": ["re:.*gate"]}, model) == alike(ROW)
    assert rows(section | {"ignore": ["re:.*mlp.experts"]}, model) == alike(ROW, GQA)


def test_an_fp8_layer_has_its_bias(rows):
    qwen, section = LLAMA | {"model_type": "qwen2"}, compressed(group("float"))
    assert rows(section, qwen) == [(*GQA[0], FP8, "row_scales_bias"), *alike(ROW)[1:]]
    assert rows(section, qwen, dtype="int8") == alike(INT8)


def test_the_head_of_an_fp8_model_stays_in_floats(rows):
    with pytest.warns(CacheWarning, match="adds no output head"):
        assert rows({"quant_method": "fbgemm_fp8"}, lm_head=True) == alike(ROW)


@pytest.mark.parametrize(
    "fields",
    [
        LLAMA | {"attention_bias": True},
        LLAMA | {"mlp_bias": True},
        LLAMA | {"model_type": "qwen2"},
        LLAMA | {"model_type": "bert"},
        {"model_type": "gpt2", "n_embd": 64, "n_head": 8, "n_layer": 2},
        {
            "model_type": "falcon",
            "hidden_size": 64,
            "num_attention_heads": 8,
            "num_hidden_layers": 2,
        },
    ],
)
def test_a_familys_names_and_biases_are_transformers(in_process, fields):
    from lttune.workloads.models.meta_device import read_model

    ours, theirs = (
        {(layer.name, layer.has_bias) for layer in model.layers if not layer.is_head}
        for model in (family_model(fields, lm_head=False), read_model(fields))
    )
    assert ours == theirs


@pytest.mark.parametrize("key", ["quantization_config", "compression_config"])
def test_the_description_is_found_wherever_it_lies(rows, key):
    described = LLAMA | {key: compressed(group("float", targets=["re:language_model.*mlp"]))}
    model = {"model_type": "llava", "text_config": described}
    assert rows(None, model) == alike(ROW, GATED)
    assert rows(None, LLAMA | {"compression_config": compressed(group("float"))}) == alike(ROW)


def test_modelopts_own_file_is_read(rows, tmp_path, hub):
    text = json.dumps({"quantization": {"quant_algo": "FP8", "exclude_modules": ["*self_attn*"]}})
    (tmp_path / "hf_quant_config.json").write_text(text)
    assert rows(None) == alike(TENSOR, GATED)
    hub.files = {"config.json": json.dumps(LLAMA).encode(), "hf_quant_config.json": text.encode()}
    assert [shape.dtype for shape in Request([1], model="owner/model").shapes()] == [FP8] * 2


def damaged(value):
    """Copies of a config, each with one of its parts replaced."""
    yield from (None, "x", 3, True, [], [3], [[]], {}, {"x": 3})
    if isinstance(value, dict):
        yield from ({**value, key: part} for key in value for part in damaged(value[key]))


def test_a_damaged_config_never_gives_a_traceback(rows):
    for section, _ in RUNNABLE:
        for broken in damaged(section):
            with suppress(ValueError):
                Quantization(Source("model", {"quantization_config": broken})).format_of("mlp")
    with pytest.raises(FileError, match=r"group_0 .* must list its targets"):
        rows(compressed(group(targets=None)))
    with pytest.raises(FileError, match='quantization_config is "awq"; it must be an object'):
        rows("awq")
