import itertools

import numpy as np
import pytest

import lttune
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


SCHEMES = [
    Scheme(*flags) for flags in itertools.product((False, True), repeat=4) if not all(flags[:2])
]


@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
@pytest.mark.parametrize(
    ("m", "k", "dtype"), [(300, 3420, "bfloat16"), (5, 40001, "float32"), (140, 4096, "float16")]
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
    options |= {name: getattr(scheme, name) for name in ("per_tensor", "asymmetric", "rotate")}
    results = lttune.quantize(x.cuda(), pad=scheme.rotate, **options)
    assert len(results) == 2 + scheme.asymmetric
    for result, expected in zip(results, plain.quantize(x, scheme, *static), strict=False):
        torch.testing.assert_close(
            result.cpu().float(), expected.squeeze(1), rtol=0, atol=0, equal_nan=True
        )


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
