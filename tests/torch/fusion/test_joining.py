"""A fused model is the same model, whatever is done to it."""

import copy
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

from lttune.torch import Int8Linear, convert, plain
from lttune.torch.fusion.fusing import joined_calls
from tests.torch.models import FAMILIES, SCHEMES, logits, tiny, transformers, with_scheme

# qkv, o, gate-up and down, in each of two blocks.
JOINED = 2 * [(64, 128), (64, 64), (64, 176), (88, 64)]


class Negated(Int8Linear):
    def forward(self, x):
        return -super().forward(x)


def joins(model):
    return {layers[0].weight.share.join: layers for layers, _ in joined_calls(model)}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_keeps_its_bits_and_its_state_dict(family):
    separate, fused = convert(tiny(family)), convert(tiny(family), fuse=True)
    assert torch.equal(logits(fused), logits(separate))
    torch.testing.assert_close(fused.state_dict(), separate.state_dict(), rtol=0, atol=0)
    for join in joins(fused):
        join.slices = True
    torch.testing.assert_close(logits(fused), logits(separate), rtol=0, atol=0.01)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_every_scheme_joins(scheme, gemms):
    model = with_scheme(tiny(), scheme)
    expected = logits(model)
    gemms.clear()
    assert torch.equal(logits(convert(model, fuse=True)), expected)
    assert gemms == JOINED


def reloaded(model, **options):
    blank = convert(tiny(), fuse=True)
    for join in joins(blank):
        join.held.w.zero_()
    blank.load_state_dict(model.state_dict(), **options)
    return blank


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model._apply(torch.clone),  # What moving to another device does.
        lambda model: pickle.loads(pickle.dumps(model)),
        lambda model: convert(model, fuse=True),
        copy.deepcopy,
        reloaded,
        lambda model: reloaded(model, assign=True),
    ],
)
def test_a_model_stays_joined_and_holds_each_weight_once(change, gemms):
    model = change(convert(tiny(), fuse=True))
    found = logits(model)
    assert gemms == JOINED
    assert torch.equal(found, logits(convert(tiny())))
    for join, layers in joins(model).items():
        for layer in layers:
            assert layer.weight.qdata.untyped_storage().data_ptr() == join.held.w.data_ptr()


@pytest.mark.parametrize("scheme", ["asymmetric", "static"])
@pytest.mark.parametrize(
    "change",
    [
        lambda attention: attention.v_proj.weight.mul_(2),
        lambda attention: attention.v_proj.bias.data.add_(1),
        lambda attention: setattr(attention.v_proj, "weight", torch.ones(32, 64)),
        lambda attention: setattr(attention.v_proj.weight, "data", torch.ones(32, 64)),
        lambda attention: setattr(attention.v_proj, "bias", None),
        lambda attention: setattr(attention.v_proj.bias, "data", torch.ones(32)),
        lambda attention: setattr(attention, "v_proj", attention.k_proj),
        lambda attention: setattr(attention.v_proj, "__class__", Negated),
        lambda attention: setattr(attention.v_proj, "forward", lambda x: x[..., :32]),
        lambda attention: setattr(attention, "v_proj", nn.Sequential(attention.k_proj)),
        lambda attention: attention.v_proj.register_forward_hook(lambda _, __, y: -y),
        lambda attention: attention.v_proj.register_forward_pre_hook(lambda _, x: -x[0]),
        lambda attention: attention.k_proj.register_forward_pre_hook(lambda _, x: x[0].neg_()),
        lambda attention: attention.v_proj.load_state_dict(
            Int8Linear(torch.eye(32, 64).char(), 1, torch.ones(32), input_scale=1).state_dict()
        ),
    ],
)
def test_a_change_to_one_sibling_is_seen(scheme, change):
    models = (with_scheme(tiny("Qwen2ForCausalLM"), scheme) for _ in range(2))
    separate, fused = (
        convert(model, fuse=on) for model, on in zip(models, (False, True), strict=True)
    )
    before = logits(fused)
    for model in separate, fused:
        change(model.model.layers[0].self_attn)
    assert torch.equal(logits(fused), logits(separate))
    assert not torch.equal(logits(fused), before)


def test_a_global_hook_sees_every_layer():
    separate, fused = (convert(tiny(), glue=on) for on in (False, True))

    def halve(module, _, y):
        return y / 2 if isinstance(module, Int8Linear) else None

    with nn.modules.module.register_module_forward_hook(halve):
        assert torch.equal(logits(fused), logits(separate))


def test_a_sibling_that_is_called_alone_leaves_nothing_for_the_next():
    separate, fused = (convert(tiny(), fuse=on).model.layers[0].self_attn for on in (False, True))
    with torch.inference_mode():  # Here, a tensor does not count its changes.
        fused.q_proj(x := torch.randn(3, 64))
        assert torch.equal(fused.k_proj(x.neg_()), separate.k_proj(x))


def test_a_sibling_works_alone_and_threads_do_not_meet():
    separate, fused = (convert(tiny(), fuse=on).model.layers[0].mlp for on in (False, True))
    xs = torch.randn(64, 3, 64).unbind()
    assert torch.equal(fused.up_proj(xs[0]), separate.up_proj(xs[0]))
    with ThreadPoolExecutor(4) as pool:
        assert all(map(torch.equal, pool.map(fused, xs), map(separate, xs)))


def test_no_activation_outlives_its_call(monkeypatch):
    mlp, real, tensors = convert(tiny(), fuse=True).model.layers[0].mlp, plain.gemm_dequant, []

    def noting(*operands):
        tensors.append(weakref.ref(y := real(*operands)))
        return y

    monkeypatch.setattr(plain, "gemm_dequant", noting)
    tensors.append(weakref.ref(x := torch.randn(3, 64)))
    mlp(x)
    del x
    assert [tensor() for tensor in tensors] == [None] * 3


def test_it_compiles_whole_with_a_static_cache_and_weights_that_graphs_need_not_copy():
    model, graphs = convert(tiny(), fuse=True), []
    cache = transformers.StaticCache(config=model.config, max_cache_len=8)
    tokens = torch.tensor([[5, 6, 7], [8, 9, 10]])
    model(tokens[:, :1], past_key_values=cache)
    twin = copy.deepcopy(cache)

    def backend(graph, _):
        calls = graph.graph.find_nodes(
            op="call_function", target=torch.ops.lttune.int8_linear.default
        )
        graphs.append([(c.args[2].meta["example_value"].shape[::-1]) for c in calls])
        marks = [term.meta["tensor_dict"] for call in calls for term in call.args[2:4]]
        assert all("_dynamo_static_input_type" in each for each in marks)
        return graph.forward

    compiled = torch.compile(model, fullgraph=True, backend=backend)
    for step in tokens.T[1:, :, None].clone():
        found = compiled(step.clone(), past_key_values=cache).logits
        torch.testing.assert_close(found, model(step, past_key_values=twin).logits)
    assert graphs == [JOINED]


def test_a_compiled_module_sees_a_siblings_new_weights():
    mlp, x = convert(tiny(), fuse=True).model.layers[0].mlp, torch.randn(3, 64)
    compiled = torch.compile(mlp, fullgraph=True, backend="aot_eager")
    before = compiled(x)
    assert torch.equal(before, mlp(x))
    mlp.up_proj.weight = torch.randn(88, 64)
    assert torch.equal(compiled(x), mlp(x))
    assert not torch.equal(compiled(x), before)


@pytest.mark.parametrize("place", ["nowhere", "inside", "outside"])
def test_weights_that_are_lent_for_one_call(place):
    """`place` is where the compiler is."""
    fused, separate = (convert(tiny(), fuse=on).model.layers[0].mlp for on in (True, False))
    x, lent = torch.randn(3, 64), {"up_proj.weight": torch.rand(88, 64)}
    options, call = {"fullgraph": True, "backend": "aot_eager"}, torch.func.functional_call
    expected = call(separate, lent, x)
    if place == "inside":
        fused.compile(**options)
    fused(x)
    lending = torch.compile(lambda *a: call(*a), **options) if place == "outside" else call
    assert torch.equal(lending(fused, lent, x), expected)
    assert torch.equal(fused(x), separate(x))
    assert joins(fused)


@pytest.mark.parametrize("strict", [False, True])
def test_it_exports(strict):
    mlp, x = convert(tiny(), fuse=True).model.layers[0].mlp, torch.randn(2, 3, 64)
    assert torch.equal(torch.export.export(mlp, (x[0],), strict=strict).module()(x[1]), mlp(x[1]))
