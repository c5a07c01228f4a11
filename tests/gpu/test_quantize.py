import itertools

import numpy as np
import pytest

import lttune
from lttune.core.layer import Prologue
from lttune.core.scheme import Scheme
from tests.gpu.cases import DTYPES, Padded

FLOATS = ["bfloat16", "float16", "float32"]


def quantized(x):
    x = x.astype(np.float32)
    with np.errstate(all="ignore"):
        scales = np.abs(x).max(axis=1, initial=0) / np.float32(127)
        scales[~np.isfinite(scales)] = np.nan
        values = np.where(scales[:, None] > 0, np.rint(x / scales[:, None]), 0)
    return values.clip(-127, 127).astype(np.int8), scales


def check(x, pad=0, offset=0):
    given = Padded(x, pad, offset)
    for result, expected in zip(lttune.quantize(given.array), quantized(x), strict=True):
        np.testing.assert_array_equal(result.get(), expected, strict=True)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    ("m", "k", "pad", "offset"),
    [
        (0, 8, 0, 0), (3, 0, 0, 0), (1, 1, 0, 0), (1, 4096, 0, 0), (5, 1001, 0, 0), (7, 64, 8, 0),
        (7, 64, 3, 0), (7, 64, 0, 1), (300, 14336, 0, 0), (2, 70000, 0, 0), (2, 70001, 0, 0),
        # Where a thread of the largest block must keep more pieces.
        *[(2, k + past, 0, 0) for k in (8192, 16384, 32768) for past in (0, 8)],
    ],
)  # fmt: skip
def test_bit_exact(dtype, m, k, pad, offset):
    rng = np.random.default_rng(k)
    x = rng.standard_normal((m, k)) * np.exp(rng.uniform(-6, 6, (m, 1)))
    check(x.astype(DTYPES[dtype]), pad, offset)


@pytest.mark.parametrize("dtype", FLOATS)
def test_zeros_ties_and_rows_that_are_not_finite(cupy, dtype):
    x = np.array([[0, 0, 0, -0.0], [127, 0.5, 1.5, -2.5], [1, np.nan, 2, 3], [1, 2, -np.inf, 3]])
    values, scales = lttune.quantize(cupy.array(x.astype(DTYPES[dtype])))
    assert values.tolist() == [[0] * 4, [127, 0, 2, -2], [0] * 4, [0] * 4]
    np.testing.assert_array_equal(scales.get(), [0, 1, np.nan, np.nan])


def test_every_magnitude_of_float32():
    rows = np.random.default_rng(0).uniform(-1, 1, (277, 512))
    check(np.ldexp(rows, np.arange(-149, 128)[:, None]).astype(np.float32))


FLAGS = [flags for flags in itertools.product((False, True), repeat=3) if not all(flags[:2])]
SCHEMES = [Scheme(*flags, rotation) for flags in FLAGS for rotation in (0, 64, 1024)]


@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
@pytest.mark.parametrize(
    ("m", "k", "dtype"),
    [
        (9, 1001, "float16"),
        (300, 3420, "bfloat16"),
        (5, 40001, "float32"),
        (140, 4096, "float16"),
        (700, 4096, "bfloat16"),
    ],
)
def test_every_scheme_has_the_bits_of_the_cpu(torch, scheme, m, k, dtype):
    from lttune.torch import plain

    torch.manual_seed(k)
    x = torch.randn(m, k).mul(torch.randn(m, 1).exp()).to(getattr(torch, dtype))
    x[0], x[1], x[2] = 0, x[1].abs(), -x[2].abs() * 2**-135
    if not scheme.per_tensor:
        x[3, -1] = -torch.nan
    static = [torch.tensor([0.02]), torch.tensor([-7]).int()][
        : scheme.static * (1 + scheme.asymmetric)
    ]
    options = dict(zip(("x_scale", "x_zero_point"), (t.cuda() for t in static), strict=False))
    options |= {name: getattr(scheme, name) for name in ("per_tensor", "asymmetric")}
    results = lttune.quantize(x.cuda(), rotate=scheme.rotation, pad=scheme.rotation, **options)
    assert len(results) == 2 + scheme.asymmetric
    assert_same(torch, results, plain.quantize(x, scheme, *static))


@pytest.mark.parametrize("rotation", [8, 128, 256, 1024])
@pytest.mark.parametrize("k", [3, 40, 576, 960, 1024, 2040, 14336, 32768, 33792, 53248 + 72])
def test_every_block_of_a_rotation_has_the_bits_of_the_cpu(torch, rotation, k):
    from lttune.torch import plain

    x = torch.randn(3, k, generator=torch.Generator().manual_seed(k))
    expected = plain.quantize(x, Scheme(rotation=rotation))
    assert_same(torch, lttune.quantize(x.cuda(), rotate=rotation), expected)


def assert_same(torch, results, expected):
    for result, right in zip(results, expected, strict=False):
        found = result.cpu().float()
        torch.testing.assert_close(found, right.view_as(found), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("options", [{}, {"per_tensor": True}, {"x_scale": 0.004}], ids=str)
def test_fp8_has_the_bits_of_the_cpu(gpu, torch, options):
    from lttune.torch import plain

    if gpu.arch < 89:
        pytest.skip(f"sm_{gpu.arch} has no fp8")
    torch.manual_seed(0)
    x = torch.randn(9, 1001).mul(torch.randn(9, 1).exp()).bfloat16()
    x[0] = 0
    scheme, scale = (
        Scheme("x_scale" in options, "per_tensor" in options, fp8=True),
        options.get("x_scale"),
    )
    expected = plain.quantize(x, scheme, scale and torch.tensor(scale))
    assert_same(torch, lttune.quantize(x.cuda(), dtype="fp8", **options), expected)


@pytest.mark.parametrize("has_residual", [False, True])
@pytest.mark.parametrize(
    ("m", "k", "dtype", "scheme"),
    [
        (140, 4096, "bfloat16", Scheme()),
        (5, 1001, "float16", Scheme(asymmetric=True)),
        (3, 4096, "bfloat16", Scheme(rotation=64)),
        (300, 4096, "bfloat16", Scheme(rotation=1024)),
        (3, 25600, "bfloat16", Scheme(rotation=1024)),
        (4, 20000, "float32", Scheme(rotation=1024)),
        (4, 40001, "float16", Scheme(rotation=1024)),
    ],
)
def test_a_norm_has_the_bits_of_the_cpu(torch, m, k, dtype, scheme, has_residual):
    from lttune.torch import plain

    torch.manual_seed(k)
    dtype, flags = (
        getattr(torch, dtype),
        {"asymmetric": scheme.asymmetric, "rotate": scheme.rotation},
    )
    x, wide, weight = (torch.randn(*shape).to(dtype) for shape in ((m, k), (m, k + 2), (k,)))
    x[0], x[1, 7], wide[0] = 0, torch.inf, 0
    flags["residual"] = wide.cuda()[:, 2:] if has_residual else None
    results = lttune.norm_quantize(x.cuda(), weight.cuda(), 1e-5, **flags)
    assert len(results) == 2 + scheme.asymmetric + has_residual
    if has_residual:
        x = x + wide[:, 2:]
        assert torch.equal(results[-1].cpu(), x)
    assert_same(
        torch,
        results[: 2 + scheme.asymmetric],
        plain.norm_quantize(x, Prologue(weight, 1e-5), scheme),
    )


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    ("tokens", "top_k", "n", "pad"),
    [(1, 8, 2048, 0), (33, 3, 1001, 0), (5, 2, 64, 2), (0, 2, 8, 0)],
)
def test_choices_are_summed_in_their_order(cupy, dtype, tokens, top_k, n, pad):
    rng = np.random.default_rng(n)
    y = rng.standard_normal((tokens * top_k, n)).astype(DTYPES[dtype])
    weights = rng.random((top_k, tokens)).astype(DTYPES[FLOATS[top_k % 3]])
    expected = np.zeros((tokens, n), np.float32)
    for choice, column in enumerate(weights.astype(np.float32)):
        expected += y[choice::top_k].astype(np.float32) * column[:, None]
    found = lttune.sum_choices(Padded(y, pad).array, cupy.array(weights).T)
    assert found.get().tobytes() == expected.astype(y.dtype).tobytes()


def test_wrong_arguments_are_named(cupy):
    x = cupy.ones((4, 8), cupy.float32)
    for message, given in {
        "x must be bfloat16 or float16 or float32": x.astype(cupy.int8),
        "x must have 2 dimensions": x[0],
        "x must be row-major": x.T,
        "x must be a CuPy array": x.get(),
    }.items():
        with pytest.raises(lttune.Error, match=message):
            lttune.quantize(given)
