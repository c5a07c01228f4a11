"""A layer's call with a prologue or an epilogue, against the same call on the CPU."""

import pytest

import lttune
from lttune.core.call import GATES
from lttune.core.layer import NO_EPILOGUE, Epilogue, Prologue
from tests.gpu.cases import activated


@pytest.fixture
def linear(torch):
    """On this device, with its results on the CPU."""
    from lttune.torch.linear import linear

    def run(device, x, layer, *parts):
        moved = (p._make(e.to(device) if torch.is_tensor(e) else e for e in p) for p in parts)
        found = linear(x.to(device), layer.to(device).weight.held, *moved)
        return [each.cpu() for each in (found if isinstance(found, tuple) else [found])]

    torch.manual_seed(0)
    return run


def layer_of(torch, k, n=48, rotation=1024):
    return lttune.torch.convert(torch.nn.Linear(k, n), rotate=rotation)


@pytest.mark.parametrize("adds_one", [False, True])
@pytest.mark.parametrize(("k", "rotation"), [(4096, 1024), (1001, 0), (1152, 1024)])
@pytest.mark.parametrize("second", ["norm", "sums", "norm of sums"])
def test_a_norm_has_the_same_bits_on_the_cpu(torch, linear, k, rotation, adds_one, second):
    (x, residual), norm_weight = torch.randn(2, 2, 70, k).bfloat16(), torch.randn(k).bfloat16()
    added, keeps = residual if "sums" in second else None, "norm" in second
    given = (
        x,
        layer_of(torch, k, 48, rotation),
        Prologue(norm_weight, 1e-5, adds_one, added, keeps_norm=keeps),
    )
    assert all(map(torch.equal, linear("cpu", *given), linear("cuda", *given)))


@pytest.mark.parametrize(
    ("k", "rotation", "dtype"),
    [
        (3072, 1024, "bfloat16"),
        (384, 1024, "float16"),
        (1001, 0, "float32"),
        (16500, 64, "bfloat16"),
    ],
)
@pytest.mark.parametrize("form", ["modulated", "before a block", "after a block"])
def test_a_layer_norm_has_the_same_bits_on_the_cpu(torch, linear, k, rotation, dtype, form):
    layer, cast = layer_of(torch, k, 48, rotation), lambda t: t.to(getattr(torch, dtype))
    for tokens in 1, 70:
        (x, residual), (scale, shift) = (
            cast(torch.randn(2, 3, tokens, k) + 9),
            cast(torch.randn(2, 3, 1, k)),
        )
        norm = {
            "modulated": Prologue(scale, 1e-6, True, norm_bias=shift),
            "before a block": Prologue(scale[0, 0], 1e-5, residual=residual),
            "after a block": Prologue(
                scale[0, 0], 1e-12, False, residual, keeps_norm=True, norm_bias=shift[0, 0]
            ),
        }[form]._replace(norm_centers=True)
        assert all(map(torch.equal, linear("cpu", x, layer, norm), linear("cuda", x, layer, norm)))


@pytest.mark.parametrize("name", GATES)
def test_an_activation_is_accurate_and_the_same_at_every_m(torch, linear, name):
    x, layer = 8 * torch.randn(1500, 256), layer_of(torch, 256, 136)
    x[1, 0], parts = torch.nan, (Prologue(), Epilogue(activation=name))
    (before,), (found,) = (
        linear("cuda", x, layer, Prologue(), NO_EPILOGUE),
        linear("cuda", x, layer, *parts),
    )
    assert found[1].isnan().all()
    before, exact = before[2:].double().numpy(), activated(before[2:].double().numpy(), name)
    assert (abs(found[2:].numpy() - exact) <= 2**-21 * abs(before)).all()
    for m in 1, 40, 300:
        assert torch.equal(linear("cuda", x[-m:], layer, *parts)[0], found[-m:])


@pytest.mark.parametrize("asymmetric", [False, True])
def test_a_sibling_has_the_bits_that_it_has_alone(torch, linear, asymmetric):
    first, second = (
        lttune.torch.Int8Linear(
            torch.randint(-128, 128, (n, 1001)).char(), 0.01, asymmetric=asymmetric
        )
        for n in (48, 131)
    )
    for m in 1, 37, 300:
        x = torch.randn(m, 1001).bfloat16()
        y, kept = linear("cuda", x, first, Prologue(keeps_quantized=True))
        assert torch.equal(y, first.cpu()(x))
        assert torch.equal(linear("cuda", x, second, Prologue(quantized=kept))[0], second.cpu()(x))


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_a_compiled_encoder_runs_them_and_gives_what_the_eager_one_does(torch, mode):
    pytest.importorskip("transformers")
    from tests.torch.models import error, tiny

    model = lttune.torch.convert(tiny("BertForMaskedLM").bert.to("cuda", torch.bfloat16))
    run = torch.compile(model, fullgraph=True, mode=mode)
    for _ in range(3):
        tokens = torch.randint(99, (3, 20), device="cuda")
        with torch.no_grad():
            assert 0 < error(run(tokens)[0], model(tokens)[0]) < 0.03
