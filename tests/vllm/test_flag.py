"""`--quantization lttune`, through real vLLM's loader."""

import copy
import re
from pathlib import Path

import pytest

pytest.importorskip("vllm")
import torch
from safetensors.torch import load_file, save_file

import lttune.torch
from lttune.check import fp8
from lttune.errors import Error
from lttune.vllm.flag import LttuneConfig
from lttune.vllm.products import layers_of
from tests.vllm import checkpoints
from tests.vllm.checkpoints import FAMILIES, FP8_FORMATS, float_model, save
from tests.vllm.layers import error, errors, experts_of, product, tokens


def taken(model):
    return {name.split(".", 3)[3] for name in layers_of(model)}


@pytest.mark.parametrize("family", FAMILIES)
def test_a_float_model_becomes_rotated_int8(worker, tmp_path, family):
    floats = float_model(family)
    model = worker.load(save(floats, tmp_path), "lttune")
    assert min((found := errors(model, floats)).values()) > 0.002
    assert max(found.values()) < 0.03, found
    big = [name for name, p in model.named_parameters() if p.dim() > 1 and p.itemsize > 1]
    assert all(re.search(r"scale|(gate|embed_tokens|lm_head)\.weight", name) for name in big)
    assert not any(name.endswith("gate") for name in taken(model))


def test_it_gives_the_bits_of_convert(worker, tmp_path):
    floats = float_model("qwen3_moe")
    model = worker.load(save(floats, tmp_path), "lttune")
    found = errors(model, lttune.torch.convert(floats))
    assert (found["qkv"], found["out"]) == (0, 0)
    assert found["experts"] < 0.005, "transformers rounds the router's weights"


@pytest.mark.parametrize("family", ["qwen2", "qwen3_moe"])
def test_only_one_layer_is_in_floats_at_a_time(worker, tmp_path, monkeypatch, family):
    from lttune.vllm.method import Int8Method

    layers, counts = [], []
    create, process = Int8Method.create_weights, Int8Method._int8

    def created(method, layer, *sizes, **more):
        layers.append(layer)
        create(method, layer, *sizes, **more)

    def has_floats(layer):
        weights = (p for name, p in layer.named_parameters() if name.endswith("weight"))
        return any(p.is_floating_point() and not p.is_meta for p in weights)

    def processed(*given):
        counts.append(sum(map(has_floats, layers)))
        return process(*given)

    monkeypatch.setattr(Int8Method, "create_weights", created)
    monkeypatch.setattr(Int8Method, "_int8", processed)
    worker.load(save(float_model(family), tmp_path), "lttune")
    assert counts == [1] * 8


@pytest.mark.parametrize("form", FP8_FORMATS)
def test_an_fp8_checkpoint_is_no_further_from_its_original_than_in_fp8(worker, tmp_path, form):
    floats = float_model(intermediate_size=640)
    model = worker.load(save(floats, tmp_path, form), "lttune")
    assert max(errors(model, floats).values()) < 0.06
    ours, theirs = model.model.layers[0], floats.model.layers[0]
    x, w = tokens(theirs, 256), theirs.self_attn.o_proj.weight.float()
    scales = {"block": fp8.BLOCK_SCALES, "row": fp8.ROW_SCALES}.get(FP8_FORMATS[form][1])
    rounded_x = fp8.rounded(x.float(), (scales or fp8.ROW_SCALES)._replace(rows=1))
    in_fp8 = rounded_x @ fp8.rounded(w, scales or fp8.Scales(len(w), None)).T
    exact = x.float() @ w.T
    assert error(product(ours.self_attn.o_proj, x), exact) < error(in_fp8, exact)
    assert ours.self_attn.o_proj.weight.dtype == torch.int8


@pytest.mark.parametrize(
    "form", sorted(FP8_FORMATS.keys() - {"fbgemm", "compressed weights alone"})
)
def test_fp8_experts_become_int8(worker, tmp_path, form):
    floats = float_model("qwen3_moe")
    model = worker.load(save(floats, tmp_path, form), "lttune")
    assert max(errors(model, floats).values()) < 0.06
    assert experts_of(model.model.layers[0]).w2_weight.dtype == torch.int8


@pytest.mark.parametrize("family", ["qwen2", "qwen3_moe", "mixtral"])
@pytest.mark.parametrize(
    ("rotate", "flag", "variables"),
    [
        (True, "lttune", {}),
        (64, None, {}),
        (False, "lttune", {}),
        (False, None, {"VLLM_PLUGINS": "lttune"}),
    ],
)
def test_what_save_writes_runs_as_it_is(worker, tmp_path, family, rotate, flag, variables):
    int8 = float_model(family)
    model = worker.load(save(int8, tmp_path, "int8", rotate=rotate), flag, **variables)
    found = errors(model, int8)
    assert (found.pop("qkv"), found.pop("out")) == (0, 0)
    assert max(found.values()) < 0.005


def test_a_saved_qwen2_moe_has_in_float_the_gate_that_vllm_never_quantises(worker, tmp_path):
    int8 = float_model("qwen2_moe", **FAMILIES["qwen3_moe"], shared_expert_intermediate_size=256)
    model = worker.load(save(int8, tmp_path, "int8"), "lttune")
    gates = (each.model.layers[1].mlp.shared_expert_gate.weight for each in (model, int8))
    assert torch.equal(*gates)
    names = "shared_expert.down_proj", "shared_experts.down_proj"  # In vLLM 0.26, and in 0.36.
    assert sum(name.endswith(names) for name in taken(model)) == 1


def test_each_layer_keeps_its_own_rotation(worker, tmp_path):
    int8 = lttune.torch.convert(float_model(), skip=["*.self_attn.*", "lm_head"], rotate=64)
    int8 = lttune.torch.convert(int8, skip=["*.o_proj", "lm_head"])
    model = worker.load(save(int8, tmp_path, "int8", rotate=False), "lttune")
    assert max(errors(model, int8).values()) < 0.005


def test_the_user_and_the_checkpoint_name_layers_to_leave(worker, tmp_path, said):
    skip = "*.down_proj, model.layers.1.self_attn.k_proj,mistyped"
    model = worker.load(save(float_model(), tmp_path / "float"), "lttune", LTTUNE_SKIP=skip)
    assert len(layers_of(model)) == 5
    assert model.model.layers[1].self_attn.qkv_proj.weight.dtype == torch.bfloat16
    assert [text for level, text in said() if level == "WARNING"] == [
        "LTTUNE_SKIP names mistyped, but this GPU has no such layer"
    ]
    folder = save(float_model(), tmp_path / "int8", "int8", skip=["*.o_proj", "lm_head"])
    model = worker.load(folder, "lttune", LTTUNE_SKIP="")
    assert taken(model) == {"self_attn.qkv_proj", "mlp.gate_up_proj", "mlp.down_proj"}


def test_a_named_layer_of_an_fp8_checkpoint_stays_fp8(worker, tmp_path):
    folder = save(float_model(), tmp_path, "compressed row")
    mlp = worker.load(folder, "lttune", LTTUNE_SKIP="*.down_proj").model.layers[0].mlp
    assert mlp.gate_up_proj.weight.dtype == torch.int8
    assert mlp.down_proj.weight.dtype == torch.float8_e4m3fn


@pytest.mark.parametrize(
    ("section", "named"),
    [
        ({"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True}, "awq"),
        ({"quant_method": "mxfp4"}, "mxfp4"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, "modelopt NVFP4"),
        (
            {"quant_method": "torchao", "quant_type": "int8_dynamic_activation_int8_weight"},
            "torchao",
        ),
        (checkpoints.INT4, "int4 weights and 16-bit activations"),
    ],
)
def test_another_format_is_refused_by_name(worker, tmp_path, section, named):
    folder = checkpoints.describe(save(float_model(), tmp_path), section)
    with pytest.raises(Error, match=f"takes float, fp8 and int8 checkpoints, not .*{named}"):
        worker.load(folder, "lttune")


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"load_format": "sharded_state"}, "--load-format sharded_state"),
        ({"LTTUNE_CACHE": "mistyped.csv"}, "mistyped.csv"),
        ({"LTTUNE_SKIP": "re:("}, "LTTUNE_SKIP: 're:\\(' is no pattern"),
        ({"LTTUNE_TUNE_SECONDS": "soon"}, "LTTUNE_TUNE_SECONDS must be"),
    ],
)
def test_what_stops_the_flag_stops_the_server(worker, tmp_path, given, cause):
    with pytest.raises(Error, match=cause):
        worker.load(save(float_model(), tmp_path), "lttune", **given)


@pytest.mark.parametrize(
    ("family", "form"), [("qwen2", "float"), ("qwen3_moe", "fp8 block"), ("qwen3_moe", "int8")]
)
def test_reloading_writes_new_weights_where_the_graphs_read_them(worker, tmp_path, family, form):
    from vllm.config import set_current_vllm_config
    from vllm.model_executor.model_loader import reload

    later = copy.deepcopy(first := float_model(family))
    for parameter in later.parameters():
        parameter.data = parameter.data.flip(-1)
    model = worker.load(save(first, tmp_path / "first", form), "lttune")
    places = {name: p.data_ptr() for name, p in model.named_parameters()}
    tensors = load_file(save(later, tmp_path / "later", form) / "model.safetensors")
    assert min(errors(model, later).values()) > 0.5

    with set_current_vllm_config(worker.config):
        reload.initialize_layerwise_reload(model)
        model.load_weights(sorted(tensors.items()))
        reload.finalize_layerwise_reload(model, worker.config.model_config)
    assert max(errors(model, later).values()) < 0.06
    assert {name: p.data_ptr() for name, p in model.named_parameters()} == places


@pytest.mark.parametrize("layer", ["self_attn.o_proj", "mlp.experts.1.up_proj"])
def test_floats_are_never_copied_into_int8(worker, tmp_path, layer):
    model = worker.load(save(float_model("qwen3_moe"), tmp_path), "lttune")
    with pytest.raises(Error, match="reload_weights"):
        model.load_weights([(f"model.layers.0.{layer}.weight", torch.ones(256, 256))])


def test_experts_without_their_scales_are_refused(worker, tmp_path):
    file = save(float_model("qwen3_moe"), tmp_path, "fp8 block") / "model.safetensors"
    tensors = {key: tensor.clone() for key, tensor in load_file(file).items()}
    del tensors["model.layers.1.mlp.experts.2.up_proj.weight_scale_inv"]
    save_file(tensors, file)
    with pytest.raises(Error, match=r"all the scales of model\.layers\.1\.mlp\.experts"):
        worker.load(tmp_path, "lttune")


@pytest.mark.parametrize("sample", ["llama", "llama-rotated", "llama-static", "experts-rotated"])
def test_the_checkpoints_of_a_release_are_served(worker, sample):
    folder = Path(__file__).parents[1] / "data/released/a268e30" / sample
    theirs = lttune.torch.load(folder).model.layers[0]
    ours = worker.load(folder, "lttune").model.layers[0]
    x = torch.randn(5, theirs.self_attn.o_proj.in_features).to(theirs.input_layernorm.weight.dtype)
    assert torch.equal(product(ours.self_attn.o_proj, x), theirs.self_attn.o_proj(x))


@pytest.mark.parametrize("groups", [None, [], ["a"], {"a": ["Linear"]}, {"a": {"weights": "int8"}}])
def test_without_the_flag_other_configs_pass_untouched(groups):
    section = {"quant_method": "theirs", "config_groups": groups}
    assert LttuneConfig.override_quantization_method(section, None) is None
