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
    signs = [(-1) ** ((i & i >> 3 & 7).bit_count() * (i < rotated_length)) for i in places]
    return (torch.tensor(signs)[:, None] if is_signed else 1) * torch.block_diag(
        *map(block, blocks)
    )


@pytest.mark.parametrize(
    ("rotation", "blocks"),
    [
        (1024, [1024, 1024]),
        (1024, [1024, 512, 256, 128, 64, 32, 16, 8, 1, 1, 1]),
        (1024, [512, 64]),
        (1024, [1] * 7),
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


def test_a_shared_offset_does_not_pile_up():
    assert rotated(torch.ones(1024), 1024).abs().max() == 4  # Without the signs, 32.


def test_the_shards_of_a_row_parallel_layer_each_rotate_their_own_inputs():
    x, w = torch.randn(3, 2 * 1376), torch.randn(5, 2 * 1376)
    shards = zip(x.chunk(2, 1), w.chunk(2, 1), strict=True)
    total = sum(rotated(x_shard, 1024) @ rotated(w_shard, 1024).T for x_shard, w_shard in shards)
    torch.testing.assert_close(total, x @ w.T, rtol=0, atol=1e-3)
