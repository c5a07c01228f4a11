"""diffusers' models and pipelines, with adapters and offloading."""

import pytest
import torch

import lttune
from lttune.cache.lookup import Cache
from lttune.torch import convert, load, save, tune, warm_up
from lttune.tuning import api
from tests.torch.diffusion import FAMILIES, denoised, denoiser, diffusers, pipeline_of
from tests.torch.models import error, int8_names

accelerate, peft = map(pytest.importorskip, ("accelerate", "peft"))
pytestmark = pytest.mark.filterwarnings("ignore")
each_family = pytest.mark.parametrize("family", FAMILIES)
CPU = torch.device("cpu")


def grouped(offload_type, **options):
    options |= {"offload_type": offload_type, "num_blocks_per_group": 1}
    return lambda model: model.enable_group_offload(CPU, CPU, **options)


# A pipeline's own methods need an accelerator. The first two are what they call.
OFFLOADS = {
    "model": lambda model: accelerate.cpu_offload_with_hook(model, CPU),
    "sequential": lambda model: accelerate.cpu_offload(model, CPU),
    "blocks": grouped("block_level"),
    "leaves": grouped("leaf_level"),
    "leaves, with copies": grouped("leaf_level", low_cpu_mem_usage=True),
}


def lora_of(family):
    """As a file has it, for layers in the blocks and at the ends."""
    model = denoiser(family)
    targets = ["to_q", "to_v", "to_out.0", "proj_out"]
    model.add_adapter(peft.LoraConfig(r=4, target_modules=targets, init_lora_weights=False))
    part = "unet" if family == "unet" else "transformer"
    return {f"{part}.{key}": t for key, t in peft.get_peft_model_state_dict(model).items()}


def with_lora(family, model):
    (pipeline := pipeline_of(family, model)).load_lora_weights(lora_of(family))
    return pipeline


@pytest.mark.parametrize("family", ["flux", "wan", "qwen"])
def test_most_of_the_error_would_come_from_the_small_layers(family):
    expected = denoised(denoiser(family))
    usual, whole = (denoised(convert(denoiser(family), small=small)) for small in (False, True))
    assert 0 < error(usual, expected) < error(whole, expected) / 3


def test_all_of_fluxs_blocks_are_int8_and_nothing_else():
    model = denoiser("flux")
    linears = [name for name, layer in model.named_modules() if type(layer) is torch.nn.Linear]
    assert int8_names(convert(model)) == [name for name in linears if "_blocks." in name]


@pytest.mark.parametrize("is_loaded_first", [False, True])
@each_family
def test_a_lora_is_loaded_switched_off_fused_and_saved(tmp_path, family, is_loaded_first):
    with_lora(family, floats := denoiser(family))
    expected, without = denoised(floats), denoised(plain := convert(denoiser(family)))
    assert error(without, expected) > 0.15
    model = denoiser(family)
    pipeline = with_lora(family, model if is_loaded_first else convert(model))
    if is_loaded_first:
        convert(model)
    assert [name.removesuffix(".base_layer") for name in int8_names(model)] == int8_names(plain)
    assert error(denoised(model), expected) < 0.03
    pipeline.disable_lora()
    assert torch.equal(denoised(model), without)
    pipeline.enable_lora()
    with pytest.raises(lttune.Error, match="fuse_lora"):
        save(model, tmp_path)
    pipeline.fuse_lora()
    pipeline.unload_lora_weights()
    save(model, tmp_path)
    assert int8_names(loaded := load(tmp_path)) == int8_names(plain)
    assert error(denoised(loaded), expected) < 0.03


@pytest.mark.parametrize("offload", OFFLOADS)
@each_family
def test_a_loaded_model_with_a_lora_is_offloaded_in_int8(tmp_path, family, offload):
    save(convert(denoiser(family)), tmp_path)
    with_lora(family, model := load(tmp_path))
    expected = denoised(model)
    OFFLOADS[offload](model)
    for _ in range(2):
        assert torch.equal(denoised(model), expected)


@pytest.mark.parametrize("offload", OFFLOADS)
def test_a_lora_is_loaded_into_an_offloaded_model(monkeypatch, offload):
    def again(pipeline, **_):  # A pipeline takes accelerate's hooks off while it loads.
        OFFLOADS[offload](pipeline.transformer)

    for method in "enable_model_cpu_offload", "enable_sequential_cpu_offload":
        monkeypatch.setattr(diffusers.FluxPipeline, method, again)
    with_lora("flux", expected := convert(denoiser("flux")))
    OFFLOADS[offload](model := convert(denoiser("flux")))
    denoised(model)
    with_lora("flux", model)
    assert torch.equal(denoised(model), denoised(expected))


def test_a_compiled_layer_follows_a_weight_that_group_offloading_swaps():
    layer, other = (convert(torch.nn.Linear(32, 8)) for _ in range(2))
    compiled, x = torch.compile(layer, backend="eager", fullgraph=True), torch.randn(3, 32)
    other.bias, before = layer.bias, compiled(x)
    expected = other(x)
    torch.utils.swap_tensors(layer.weight, other.weight)
    assert torch.equal(compiled(x), expected)
    assert torch.equal(torch.compile(other, backend="eager")(x), before)


@pytest.mark.parametrize(("family", "offload"), [*zip(FAMILIES, OFFLOADS, strict=False)])
def test_tune_asks_for_the_gemms_that_run(monkeypatch, tmp_path, gemms, family, offload):
    (floats := denoiser(family)).save_pretrained(tmp_path)
    model = convert(type(floats).from_pretrained(tmp_path, torch_dtype=torch.bfloat16))
    denoised(model)
    OFFLOADS[offload](model)
    asked = []

    def noting(shapes, out_dtype, **_):
        asked.extend((*shape, out_dtype) for shape in shapes)
        return Cache([])

    monkeypatch.setattr(api, "tune", noting)
    tune(model, tmp_path / "cache.csv", m=[1, 6, 16])
    assert sorted(asked) == sorted({(m, *kn, torch.bfloat16) for m in (1, 6, 16) for kn in gemms})


def test_warming_up_weights_that_are_not_there_is_refused():
    OFFLOADS["sequential"](model := convert(denoiser("flux")))
    with pytest.raises(lttune.Error, match="warm up before you offload"):
        warm_up(model, [16])


def test_a_whole_pipeline_is_refused(tmp_path):
    pipeline = pipeline_of("flux", denoiser("flux"))
    for call in convert, lambda model: tune(model, tmp_path / "cache.csv"):
        with pytest.raises(lttune.Error, match=r"not a FluxPipeline.*pipeline\.transformer"):
            call(pipeline)
