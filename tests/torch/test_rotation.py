"""The rotation against its definition in lttune/core/scheme.py. Stored weights depend on it."""

import pytest
import torch

from lttune.torch.plain import rotated


def matrix(blocks, is_signed):
    def block(size):
        signs = [[(-1) ** (i & j).bit_count() for j in range(size)] for i in range(size)]
        return torch.tensor(signs) / size**0.5

    rotated_length = sum(size for size in blocks if size > 1)
    places = range(sum(blocks))
    signs = [(-1) ** ((i & i >> 1 & 0x155).bit_count() * (i < rotated_length)) for i in places]
    return (torch.tensor(signs)[:, None] if is_signed else 1) * torch.block_diag(
        *map(block, blocks)
    )


@pytest.mark.parametrize(
    ("rotation", "blocks"),
    [
        (1024, [1024, 1024]),
        (1024, [1024, 512, 256, 128, 64, 32, *[1] * 27]),
        (1024, [512, 64]),
        (1024, [1] * 31),
        (64, [64, 64, *[1] * 40]),
        (256, [256]),
    ],
    ids=lambda value: str(value)[:20],
)
def test_it_is_the_matrix_that_the_format_says(rotation, blocks):
    x = torch.randn(2, 3, sum(blocks))
    y = rotated(x, rotation)
    torch.testing.assert_close(y, x @ matrix(blocks, is_signed=rotation == 1024))
    torch.testing.assert_close(rotated(y, rotation, back=True), x)


@pytest.mark.parametrize("size", [1e-30, 1, 1e30])
@pytest.mark.parametrize("outlier", [1, 1e2, 1e5])
def test_the_kernels_roundings_are_far_finer_than_int8s(size, outlier):
    x = size * torch.randn(4, 1024 + 512 + 40)
    x[:, 7] *= outlier
    exact = rotated(x, 1024)
    steps = exact.abs().amax(1, keepdim=True) / 127
    assert (
        (rotated(x, 1024, as_kernel=True) - exact) / steps
    ).square().mean().sqrt() < 0.05  # int8: 0.29.


def test_a_shared_offset_does_not_pile_up():
    assert rotated(torch.ones(1024), 1024).abs().max() == 1  # Without the signs, 32.


def test_the_shards_of_a_row_parallel_layer_each_rotate_their_own_inputs():
    x, w = torch.randn(3, 2 * 1376), torch.randn(5, 2 * 1376)
    shards = zip(x.chunk(2, 1), w.chunk(2, 1), strict=True)
    total = sum(rotated(x_shard, 1024) @ rotated(w_shard, 1024).T for x_shard, w_shard in shards)
    torch.testing.assert_close(total, x @ w.T, rtol=0, atol=1e-3)
