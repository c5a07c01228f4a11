import itertools

import ml_dtypes
import numpy
import pytest
import torch

from lttune.check import fp8
from tests.torch.models import error, tiny


@pytest.mark.parametrize(("rows", "columns"), [(128, 128), (1, 128), (1, None)])
def test_each_block_is_rounded_with_its_own_scale(rows, columns):
    torch.manual_seed(0)
    matrix = torch.randn(130, 300) * torch.randn(130, 300).mul(3).exp()
    matrix[128:] = 0
    expected, width = matrix.numpy().copy(), columns or 300
    for row, column in itertools.product(range(0, 128, rows), range(0, 300, width)):
        block = expected[row : row + rows, column : column + width]
        scale = abs(block).max() / numpy.float32(448)
        block[:] = (block / scale).astype(ml_dtypes.float8_e4m3fn).astype("float32") * scale
    assert numpy.array_equal(fp8.rounded(matrix, fp8.Scales(rows, columns)), expected)


def test_experts_differ_from_float_ones_by_their_rounding():
    experts = tiny("MixtralForCausalLM").model.layers[0].mlp.experts
    given = torch.randn(9, 64), torch.rand(9, 4).topk(2).indices, torch.rand(9, 2)
    assert 0.02 < error(fp8.simulated(fp8.BLOCK_SCALES, experts)(*given), experts(*given)) < 0.1
