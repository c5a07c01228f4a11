"""What the pass takes into our calls, and that the results stay what they were."""

import re

import pytest
import torch
from torch import nn
from torch._inductor.utils import run_and_get_code
from torch.nn import functional

from lttune.torch import Int8Linear, convert
from tests.torch.graph.compiling import compiled
from tests.torch.models import SIZES, error, in_scheme, tiny

K, TOKENS = 64, torch.arange(3, 27).view(2, 12)
TAKEN = ["takes", "takes", ""]  # k, v, and the projection after attention.
BLOCKS = {
    "BertModel": ["add+layernorm+kept+gives", *TAKEN, "add+layernorm+kept+gelu", ""],
    "GPTNeoXForCausalLM": ["layernorm", "", "layernorm+gelu", ""],
    "LlamaForCausalLM": ["add+norm+gives", *TAKEN, "add+norm+gives", "takes", ""],
    "Gemma2ForCausalLM": ["norm+gives", *TAKEN, "norm+gives", "takes", ""],
}


def layer(n=K, **options):
    return Int8Linear.from_linear(nn.Linear(K, n), **options)


def check(function, *given, dynamic=None):
    """In float32, only the order of a few steps differs, which moves the odd value by one step."""
    found, calls = compiled(function, *given, dynamic=dynamic)
    for each, expected in zip(found, function(*given), strict=True):
        assert (each.shape, each.dtype) == (expected.shape, expected.dtype)
        assert error(each, expected) < (0.005 if each.dtype == torch.float32 else 0.03)
    return calls


@pytest.mark.parametrize("family", BLOCKS)
def test_the_last_block_of_a_transformer(family):
    model = tiny(family, SIZES | {"intermediate_size": 96} if family == "BertModel" else None)
    for name, parameter in model.named_parameters():
        parameter.add_(0.2 * torch.randn_like(parameter) * ("norm" in name.lower()))
    convert(model.bfloat16(), skip=["pooler"] * (family == "BertModel"))
    calls = check(lambda: model(TOKENS, use_cache=False)[:1])
    assert sorted(calls[-len(BLOCKS[family]) :]) == sorted(BLOCKS[family])


def test_a_diffusion_models_blocks():
    flux = pytest.importorskip("diffusers.models.transformers.transformer_flux")
    heads = {"num_attention_heads": 4, "attention_head_dim": 16}
    block = convert(flux.FluxTransformerBlock(K, **heads))
    calls = check(block.eval(), torch.randn(2, 9, K), torch.randn(2, 5, K), torch.randn(2, K))
    per_stream = ["layernorm+gives", *TAKEN, "layernorm+gelu_tanh", ""]
    assert sorted(filter(None, calls)) == sorted(filter(None, 2 * per_stream))


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    ("shape", "calls"),
    [
        ((K,), ["layernorm"]),
        ((1, 1, K), ["layernorm"]),
        ((3, 1, K), ["layernorm"]),
        ((1, 3, K), [""]),  # One for each place in a sample.
        ((3, K), [""]),
        ((3, 3, K), [""]),
        ((3, 1, 1), [""]),
    ],
)
def test_a_scale_and_a_shift_go_in_if_a_samples_tokens_share_them(shape, calls, dynamic):
    def modulated(x, scale, shift, to=layer()):  # noqa: B008
        return [to(functional.layer_norm(x, [K]) * (1 + scale) + shift)]

    given = torch.randn(3, 3, K) + 5, torch.randn(shape), torch.randn(shape)
    assert check(modulated, *given, dynamic=dynamic) == calls


def test_what_only_looks_like_a_norm_stays_outside():
    to, weight = layer(), torch.randn(K)

    def near_misses(x, other):
        spread, mean = torch.var_mean(x, -1, correction=0, keepdim=True)
        squares = x.pow(2)
        return map(
            to,
            (
                functional.layer_norm(x, [K, K]) * weight,
                (other - mean) * torch.rsqrt(spread + 1e-5) * weight,
                (x - spread) * torch.rsqrt(spread + 1e-5) * weight,
                x * torch.rsqrt(squares.mean(-2, keepdim=True) + 1e-5) * weight,
                other * torch.rsqrt(squares.mean(-1, keepdim=True) + 1e-5) * weight,
                x * torch.rsqrt(x.pow(4).mean(-1, keepdim=True) + 1e-5) * weight,
                functional.rms_norm(x, [K], weight, 1e-5) + weight,
                functional.layer_norm(x, [K], weight, eps=2.0),
                functional.layer_norm(x, [K], weight).half(),
            ),
        )

    assert not any(check(lambda *given: [*near_misses(*given)], *torch.randn(2, 2, K, K)))


def test_what_others_read_is_kept_for_them():
    first, second, norm = layer(), layer(), nn.RMSNorm(K, 1e-5)

    def kept(x, residual):
        normed, sums = norm(x + residual), x * 2 + residual
        both, y = norm(also := residual + x), second(x)
        active = functional.gelu(y)
        return first(normed), normed, first(norm(sums)), first(both), both, also, first(active), y

    calls = check(kept, *torch.randn(2, 5, K))
    assert sorted(calls) == ["", "", "add+norm+kept", "norm", "norm+kept"]


def test_a_norm_whose_scale_comes_from_its_input_stays_outside():
    first, second = layer(), layer()

    def modulated(x, residual):
        sums = x + residual
        return [first(functional.layer_norm(sums, [K]) * second(sums[:, :1]))]

    assert check(modulated, *torch.randn(2, 2, 5, K)) == ["", ""]


def test_only_siblings_of_one_scheme_share_and_keep_their_bits():
    plain = layer(rotate=False)
    others = [in_scheme(plain, scheme) for scheme in ("asymmetric", "static", "per tensor")]
    layers, x = [plain, layer(), *others, layer(40, rotate=False)], torch.randn(5, K)
    found, calls = compiled(lambda: [each(x) for each in layers])
    assert sorted(calls) == ["", "", "", "", "gives", "takes"]
    assert all(torch.equal(y, each(x)) for y, each in zip(found, layers, strict=True))


def test_inductor_runs_the_pass_unasked_and_gradients_flow():
    first, second, third, norm = layer(), layer(), layer(), nn.LayerNorm(K)

    def block(x):
        normed = norm(x)
        return third(functional.silu(first(normed))) + second(normed)

    x, run = torch.randn(5, K), torch.compile(block, options={"fx_graph_cache": False})
    found, (code,) = run_and_get_code(run, x)
    assert error(found, block(x)) < 0.005
    assert len(re.findall(r"= lttune_int8_linear", code)) == 3
    assert "'silu'" in code
    with torch.enable_grad():
        gradients = [torch.autograd.grad(f(x.requires_grad_()).sum(), x)[0] for f in (run, block)]
    assert error(*gradients) < 0.005


def test_it_compiles_whole_under_autocast():
    first, second = layer(), layer()
    with torch.autocast("cpu", torch.bfloat16):
        calls = check(lambda x: [second(functional.gelu(first(x)))], torch.randn(5, K))
    assert calls == ["gelu", ""]
