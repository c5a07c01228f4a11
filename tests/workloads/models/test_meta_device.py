import random

import pytest

from lttune.errors import ArgumentError, CacheWarning, FileError
from lttune.workloads import models
from lttune.workloads.models import model_layers
from tests.workloads.models.coverage import MODEL_TYPES, Verdict, judge
from tests.workloads.models.test_families import DENSE, GATED, GQA, LATENT, MOE

pytestmark = pytest.mark.usefixtures("in_process")

SMALL = {**DENSE, "num_hidden_layers": 2}
TOWER = {"hidden_size": 48, "intermediate_size": 80, "num_attention_heads": 4}
TOWER_LAYERS = {(48, 144), (48, 48), (48, 80), (80, 48)}
DEEPSEEK = {**LATENT, "num_key_value_heads": 8, "n_routed_experts": 16}


@pytest.mark.slow
@pytest.mark.parametrize("model_type", random.Random(1).sample(MODEL_TYPES, 4))
def test_no_model_type_is_wrong_in_silence(model_type):
    """A sample. `python -m benchmarks.tuner.model_coverage` judges them all."""
    verdict, detail = judge(model_type)
    assert verdict is not Verdict.WRONG, detail


@pytest.mark.parametrize("model_type", ["bart", "openai-gpt", "jetmoe", "dbrx", "mamba2"])
def test_unusual_layers_are_those_that_a_forward_pass_runs(model_type):
    assert judge(model_type) == (Verdict.RIGHT, "")


@pytest.mark.parametrize(
    "spoil",
    [
        lambda layers: layers[:-1],
        lambda layers: [*layers, (8, 8)],
        lambda layers: [(n, k) for k, n in layers],
    ],
)
def test_the_judge_notices_a_wrong_answer(monkeypatch, spoil):
    monkeypatch.setattr(models, "model_layers", lambda *a, **kw: spoil(model_layers(*a, **kw)))
    assert judge("gpt2")[0] is Verdict.WRONG


@pytest.mark.filterwarnings("ignore:.*how experts are split")
@pytest.mark.parametrize("options", [{}, {"separate": True}, {"tp": 4, "lm_head": True}])
@pytest.mark.parametrize(
    ("model_type", "architecture", "fields"),
    [
        ("llama", "LlamaForCausalLM", SMALL),
        ("mixtral", "MixtralForCausalLM", SMALL),
        ("qwen3_moe", "Qwen3MoeForCausalLM", {**MOE, "mlp_only_layers": [1]}),
        ("deepseek_v3", "DeepseekV3ForCausalLM", DEEPSEEK),
    ],
)
def test_a_known_architecture_under_a_new_name_equals_its_family(
    layers, model_type, architecture, fields, options
):
    built = layers("a_new_name", {**fields, "architectures": [architecture]}, **options)
    assert set(built) == set(layers(model_type, fields, **options))


def test_a_nested_config_may_omit_its_defaults(layers):
    text = {"model_type": "llama", "vocab_size": 32064}
    assert layers("llava", {"text_config": text}) == model_layers("llama-2-7b")


def test_a_multimodal_model_gives_its_towers(layers):
    fields = {"text_config": {"model_type": "llama", **SMALL}, "vision_config": TOWER}
    assert set(layers("llava", fields)) == {*GQA, *GATED, *TOWER_LAYERS, (48, 64)}
    fields["quantization_config"] = {"ignore": ["re:vision_tower.*", "multi_modal_projector"]}
    assert set(layers("llava", fields)) == {*GQA, *GATED}


def test_an_unknown_wrapper_gives_its_language_model(layers):
    fields = {"text_config": {"model_type": "llama", **SMALL}, "vision_config": TOWER}
    with pytest.warns(CacheWarning, match='left out the towers.*no model for .*"new"'):
        assert layers("new", fields) == GQA + GATED


@pytest.mark.parametrize("model_type", ["vit", "hubert"])
def test_vision_and_audio_models(layers, model_type):
    extra = {"hubert": {(512, 48)}}.get(model_type, set())
    assert set(layers(model_type, TOWER)) == TOWER_LAYERS | extra


def test_cross_attention_fuses_keys_and_values_alone(layers):
    fields = {"d_model": 64, "d_kv": 10, "num_heads": 4, "d_ff": 96, "vocab_size": 101}
    found = layers("t5", {**fields, "feed_forward_proj": "gated-gelu"})
    assert set(found) == {(64, 120), (64, 40), (64, 80), (40, 64), *GATED}


def test_tp_follows_the_plan_and_keeps_heads_whole(layers):
    assert layers("granite", SMALL, tp=4) == [(64, 32), (16, 64), (64, 48), (24, 64)]
    with pytest.raises(ArgumentError, match=r"8 heads.*tp can be 1, 2, 4, 8$"):
        layers("granite", SMALL, tp=16)


def test_tp_is_refused_without_a_plan(layers):
    with pytest.raises(ArgumentError, match=r"no plan .* of BloomForCausalLM"):
        layers("bloom", {}, tp=2)


def test_experts_outside_the_plan_are_split_with_a_warning(layers):
    with pytest.warns(CacheWarning, match="does not say how experts are split"):
        assert {(64, 96), (48, 64)} < set(layers("olmoe", SMALL, tp=2))


def test_weights_outside_linear_layers_are_named(layers):
    with pytest.warns(CacheWarning, match=r"no plain linear layers: .*layer\.\*\.rel_attn\.q,"):
        assert layers("xlnet", {"n_layer": 1}) == [(1024, 4096), (4096, 1024)]


@pytest.mark.parametrize(
    ("model_type", "fields", "message"),
    [
        ("new", SMALL, 'no model for the model_type "new".*--shapes'),
        (["llama"], {"architectures": "Llama"}, "no model for the model_type"),
        ("new", {"architectures": ["pipeline", "PreTrainedModel", 3]}, "no model for"),
        ("granite", {**SMALL, "hidden_size": "64"}, "cannot build GraniteForCausalLM.*hidden_size"),
        ("granite", {**SMALL, "intermediate_size": 200_000}, "down_proj .* too large"),
        ("resnet", {}, "no linear layers"),
    ],
)
def test_a_refusal_names_its_cause(layers, model_type, fields, message):
    with pytest.raises(FileError, match=message):
        layers(model_type, fields)
