"""peft, accelerate and diffusers on a converted model."""

import copy
import weakref

import pytest
import torch

from lttune.torch import convert
from tests.torch.models import error, int8_names, logits, tiny

accelerate, diffusers, peft = map(pytest.importorskip, ("accelerate", "diffusers", "peft"))
pytestmark = pytest.mark.filterwarnings("ignore")
TARGETS = {
    "LlamaForCausalLM": {"target_modules": ["q_proj", "v_proj", "up_proj", "lm_head"]},
    "GPT2LMHeadModel": {"target_modules": ["c_attn", "c_proj"], "fan_in_fan_out": True},
}


def with_lora(model, seed=0, **options):
    torch.manual_seed(seed)
    options = (
        TARGETS[type(model).__name__] | options if type(model).__name__ in TARGETS else options
    )
    return peft.get_peft_model(
        model, peft.LoraConfig(r=4, init_lora_weights=False, **options)
    ).eval()


@pytest.mark.parametrize("use_dora", [False, True])
@pytest.mark.parametrize("is_added_first", [False, True])
@pytest.mark.parametrize("family", TARGETS)
def test_an_adapter_is_added_merged_and_taken_out_again(family, is_added_first, use_dora):
    expected = logits(with_lora(tiny(family), use_dora=use_dora))
    assert error(logits(tiny(family)), expected) > 0.2
    if is_added_first:
        model = convert(with_lora(tiny(family), use_dora=use_dora), glue=True)
    else:
        model = with_lora(convert(tiny(family), glue=True), use_dora=use_dora)
    assert not [name for name in int8_names(model) if "lora" in name or "lm_head" in name]
    assert error(logits(model), expected) < 0.05
    model.merge_adapter()
    assert error(logits(model), expected) < 0.05
    model.unmerge_adapter()
    assert error(logits(model), expected) < 0.05
    merged = model.merge_and_unload(safe_merge=True)
    assert error(logits(merged), expected) < 0.05
    assert int8_names(merged) == int8_names(convert(tiny(family)))


def test_an_adapter_is_swapped_and_saved_in_floats(tmp_path):
    from peft.utils.hotswap import hotswap_adapter

    second = with_lora(tiny(), seed=1, target_modules=["q_proj", "up_proj"])
    second.save_pretrained(tmp_path / "second")
    model = convert(with_lora(tiny(), target_modules=["q_proj", "up_proj"]), glue=True)
    hotswap_adapter(model, str(tmp_path / "second"), "default", torch_device="cpu")
    assert error(logits(model), logits(second)) < 0.05
    model.save_pretrained(tmp_path / "again")
    again = peft.PeftModel.from_pretrained(tiny(), tmp_path / "again")
    assert torch.equal(logits(again), logits(second))


def test_an_adapter_on_experts():
    options = {"target_modules": [], "target_parameters": ["experts.gate_up_proj"]}
    floats, model = (
        with_lora(each(tiny("MixtralForCausalLM")), **options) for each in (copy.copy, convert)
    )
    assert error(logits(floats), logits(tiny("MixtralForCausalLM"))) > 0.1
    assert error(logits(model), logits(floats)) < 0.04


@pytest.mark.parametrize("family", ["LlamaForCausalLM", "MixtralForCausalLM"])
@pytest.mark.parametrize(
    "config",
    [
        lambda: peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4),
        lambda: peft.PromptEncoderConfig(task_type="CAUSAL_LM", num_virtual_tokens=4),
        lambda: peft.LoraConfig(target_modules=["k_proj"], init_lora_weights=False),
    ],
)
def test_what_peft_trains_gets_the_float_models_gradients(family, config):
    def gradients(change):
        model, tokens = tiny(family), torch.arange(3, 19)[None]
        model = change(peft.get_peft_model(model, config()))
        with torch.enable_grad():
            model(input_ids=tokens, labels=tokens).loss.backward()
        return torch.cat([p.grad.flatten() for p in model.parameters() if p.requires_grad])

    assert error(gradients(lambda model: convert(model, glue=True)), gradients(copy.copy)) < 0.1


@pytest.mark.parametrize("offload_buffers", [False, True])
@pytest.mark.parametrize("family", ["Qwen2ForCausalLM", "GPT2LMHeadModel", "MixtralForCausalLM"])
def test_accelerate_offloads_it_in_int8(family, offload_buffers):
    model = convert(tiny(family), fuse=True)
    expected, weights = logits(model), [p for p in model.parameters() if hasattr(p, "qdata")]
    held = [weakref.ref(w.share.join.held.w if w.share else w.qdata) for w in weights]
    elsewhere = copy.deepcopy(model.state_dict())  # As the copy from a GPU is.
    del weights
    accelerate.cpu_offload(model, torch.device("cpu"), offload_buffers, state_dict=elsewhere)
    assert torch.equal(logits(model), expected)
    assert all(parameter.is_meta for parameter in model.parameters())
    assert not any(tensor() is not None for tensor in held)


def test_accelerate_offloads_it_to_disk(tmp_path):
    model = convert(tiny().bfloat16(), glue=True)
    expected = logits(model)
    assert (
        error(logits(accelerate.disk_offload(model, tmp_path, torch.device("cpu"))), expected)
        < 0.03
    )


def wan():
    """It asks its time embedder's first parameter for a dtype."""
    sizes = {"in_channels": 4, "out_channels": 4, "text_dim": 16, "freq_dim": 32, "ffn_dim": 32}
    heads = {"num_attention_heads": 2, "attention_head_dim": 24, "rope_max_seq_len": 32}
    model = diffusers.WanTransformer3DModel(num_layers=2, **sizes, **heads).eval()
    return model, (torch.randn(1, 4, 2, 8, 8), torch.tensor([500]), torch.randn(1, 6, 16))


@pytest.mark.parametrize("offload_type", ["block_level", "leaf_level"])
def test_diffusers_offloads_it(offload_type):
    model, inputs = wan()
    floats = model(*inputs).sample
    expected = convert(model)(*inputs).sample
    assert error(expected, floats) < 0.05
    cpu = torch.device("cpu")
    model.enable_group_offload(cpu, cpu, offload_type, num_blocks_per_group=1)
    assert torch.equal(model(*inputs).sample, expected)


def test_diffusers_fuses_its_projections_from_our_weights():
    model, inputs = wan()
    expected = model(*inputs).sample
    convert(model).fuse_qkv_projections()
    assert error(model(*inputs).sample, expected) < 0.05
