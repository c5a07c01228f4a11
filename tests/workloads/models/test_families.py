import pytest

from lttune.errors import CacheWarning, FileError

BARE = {"hidden_size": 64, "num_attention_heads": 8, "vocab_size": 101}
DENSE = {**BARE, "intermediate_size": 96, "num_key_value_heads": 2}
MOE = {**DENSE, "moe_intermediate_size": 20, "num_hidden_layers": 4}
LATENT = {
    **MOE,
    "q_lora_rank": 24,
    "kv_lora_rank": 12,
    "qk_nope_head_dim": 6,
    "qk_rope_head_dim": 4,
    "v_head_dim": 5,
    "first_k_dense_replace": 1,
    "n_shared_experts": 2,
}
GLM = {"hidden_size": 64, "num_attention_heads": 8, "ffn_hidden_size": 96, "kv_channels": 8}
OLD_FALCON = {"hidden_size": 64, "n_head": 8}

MHA, GQA, MQA = ([(64, n), (64, 64)] for n in (192, 96, 80))
MLA = [(64, 40), (24, 80), (12, 88), (40, 64)]
GATED, FOURFOLD = [(64, 192), (96, 64)], [(64, 256), (256, 64)]
EXPERT, SHARED = [(64, 40), (20, 64)], [(64, 80), (40, 64)]


@pytest.mark.parametrize(
    ("model_type", "fields", "expected"),
    [
        *((name, DENSE, GQA + GATED) for name in ("llama", "mistral", "mixtral", "qwen2", "phi3")),
        ("llama", {**BARE, "intermediate_size": 96.0}, MHA + GATED),
        ("mistral", {**DENSE, "head_dim": None}, GQA + GATED),
        ("mistral", {**DENSE, "head_dim": 10}, [(64, 120), (80, 64), *GATED]),
        ("qwen3", DENSE, [(64, 1536), (1024, 64), *GATED]),
        ("gemma2", DENSE, [(64, 3072), (2048, 64), *GATED]),
        (
            "gemma3",
            {"text_config": {"hidden_size": 64, "intermediate_size": 96}},
            [(64, 4096), (2048, 64), *GATED],
        ),
        ("mistral3", {"text_config": {"model_type": "mistral", **DENSE}}, GQA + GATED),
        ("qwen3_moe", MOE, GQA + EXPERT),
        ("qwen3_moe", {**MOE, "mlp_only_layers": [0]}, GQA + GATED + EXPERT),
        ("qwen3_moe", {**MOE, "decoder_sparse_step": 2}, GQA + GATED + EXPERT),
        ("qwen3_moe", {**MOE, "num_experts": 0}, GQA + GATED),
        ("deepseek_v3", LATENT, MLA + GATED + EXPERT + SHARED),
        ("deepseek_v3", {**LATENT, "first_k_dense_replace": 4}, MLA + GATED),
        (
            "deepseek_v3",
            {**LATENT, "q_lora_rank": None, "first_k_dense_replace": 0, "n_shared_experts": None},
            [(64, 16), (64, 80), *MLA[2:], *EXPERT],
        ),
        ("gpt2", {"n_embd": 64, "n_head": 8, "n_inner": None}, MHA + FOURFOLD),
        ("gpt2", {"n_embd": 64, "n_head": 8, "n_inner": 96}, [*MHA, (64, 96), (96, 64)]),
        ("falcon", {**BARE, "num_kv_heads": 2}, MQA + FOURFOLD),
        ("falcon", {**BARE, "num_kv_heads": 2, "multi_query": False}, MHA + FOURFOLD),
        ("falcon", {**BARE, "num_kv_heads": 2, "new_decoder_architecture": True}, GQA + FOURFOLD),
        ("falcon", {**BARE, "ffn_hidden_size": 96}, [*MQA, (64, 96), (96, 64)]),
        ("RefinedWebModel", {**OLD_FALCON, "multi_query": True}, MQA + FOURFOLD),
        ("RefinedWeb", {**OLD_FALCON, "n_head_kv": 2}, GQA + FOURFOLD),
        ("chatglm", {**GLM, "multi_query_group_num": 2}, MHA + GATED),
        (
            "chatglm",
            {**GLM, "multi_query_group_num": 2, "multi_query_attention": True},
            GQA + GATED,
        ),
        ("bert", DENSE, [*MHA, (64, 96), (96, 64)]),
    ],
)
def test_each_family_has_its_layers(layers, model_type, fields, expected):
    assert layers(model_type, fields) == expected


@pytest.mark.parametrize(
    ("model_type", "fields", "expected"),
    [
        ("llama", DENSE, [(64, 32), (64, 8), (64, 8), (32, 64), (64, 48), (64, 48), (48, 64)]),
        ("phi3", DENSE, [(64, 48), (32, 64), (64, 96), (48, 64)]),
        ("mixtral", DENSE, [(64, 32), (64, 8), (64, 8), (32, 64), (64, 96), (48, 64)]),
    ],
)
def test_separate_parts_all_but_what_is_one_weight(layers, model_type, fields, expected):
    assert layers(model_type, fields, tp=2, separate=True) == expected


def test_a_familys_tower_is_left_out_with_a_warning(layers):
    with pytest.warns(CacheWarning, match=r"left out the towers \(vision_config\)"):
        found = layers("gemma3", {"text_config": {**DENSE, "head_dim": 8}, "vision_config": BARE})
    assert found == GQA + GATED


def test_tp_splits_experts_and_heads_but_not_the_low_ranks(layers):
    attention = [(64, 40), (24, 20), (12, 22), (10, 64)]
    mlps = [(64, 48), (24, 64), (64, 10), (5, 64), (64, 20), (10, 64)]
    assert layers("deepseek_v3", LATENT, tp=4) == attention + mlps


@pytest.mark.parametrize(
    ("model_type", "fields", "head"),
    [
        ("bert", DENSE, [(64, 64), (64, 51)]),
        ("chatglm", {**GLM, "vocab_size": 101, "padded_vocab_size": 128}, [(64, 64)]),
        ("gemma3", {"text_config": {"hidden_size": 64}}, [(64, 131104)]),
    ],
)
def test_the_output_head_on_two_gpus(layers, model_type, fields, head):
    assert layers(model_type, fields, tp=2, lm_head=True)[4:] == head


@pytest.mark.parametrize(
    ("model_type", "fields", "message"),
    [
        ("llama", {**DENSE, "num_hidden_layers": 10**9}, "num_hidden_layers .* to 4096"),
        ("llama", BARE, "intermediate_size is missing"),
        ("qwen2", {**BARE, "intermediate_size": 96}, "num_key_value_heads is missing"),
        ("gpt2", {"n_head": 8}, "n_embd is missing"),
        ("gemma3", {}, "is missing"),
        ("gemma3", {"text_config": None}, "text_config is null"),
        *(
            ("llama", {**DENSE, "hidden_size": size}, "hidden_size is .* a whole number from 1")
            for size in (0, -64, 64.5, "64", True, None, [64], 10**30, float("nan"))
        ),
        ("llama", {**DENSE, "hidden_size": 65}, "a multiple of the 8 heads"),
        ("llama", {**DENSE, "num_key_value_heads": 3}, "a divisor of the 8 heads"),
        ("llama", {**DENSE, "intermediate_size": 200_000}, "too large .*K = 200000"),
        ("falcon", {**BARE, "multi_query": "false"}, "true or false"),
        ("qwen3_moe", {**MOE, "mlp_only_layers": "0"}, "a list of layer numbers"),
    ],
)
def test_a_bad_field_is_named(layers, model_type, fields, message):
    with pytest.raises(FileError, match=f"config.json: .*{message}"):
        layers(model_type, fields)
