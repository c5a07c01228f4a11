"""The Hadamard rotations that a checkpoint runs around its layers, as QuIP's do."""

from collections import defaultdict
from functools import reduce

import torch
from torch import Tensor, nn

from lttune.core.checkpoint import Layer, Transform
from lttune.core.layer import Weight
from lttune.core.scheme import NARROW_ROTATIONS, WIDE_ROTATION
from lttune.errors import FileError
from lttune.torch.weight import Int8Weight, held


def _sylvester(size: int) -> Tensor:
    pair = torch.tensor([[1.0, 1], [1, -1]], dtype=torch.float32, device="cpu")
    return reduce(torch.kron, [pair] * (size.bit_length() - 1), pair[:1, :1])


def by_layer(
    model: nn.Module, given: list[Transform], layers: dict[str, Layer], files: dict[str, Tensor]
) -> dict[str, list[tuple[Transform, Tensor]]]:
    """The transforms of each layer, with their matrices."""
    found: dict[str, list[tuple[Transform, Tensor]]] = defaultdict(list)
    for use in given:
        # The layers of one size share their tensors, which only one of them may store.
        parts = ((*key.split(".")[-2:], tensor) for key, tensor in files.items() if use.name in key)
        stored = {(part, len(tensor)): tensor for owner, part, tensor in parts if owner == use.name}
        if not (meant := [(n, m) for n, m in model.named_modules() if use.runs_with(layers[n])]):
            raise FileError(f"the transform {use.name} finds no layer among {use.targets}")
        for name, layer in meant:
            if not isinstance(layer, nn.Linear):
                raise FileError(f"lttune runs the transform {use.name} on a Linear, not on {name}")
            if any(other.of_input == use.of_input for other, _ in found[name]):
                raise FileError(f"{name} has two transforms on one side, in no stated order")
            length = layer.in_features if use.of_input else layer.out_features
            found[name].append((use, _matrix(use, length, stored)))
    return found


def _matrix(use: Transform, length: int, stored: dict[tuple[str, int], Tensor]) -> Tensor:
    size = use.size or length
    matrix, order = stored.get(("weight", size)), stored.get(("perm", size))
    if matrix is None and not use.is_random:
        matrix = stored["weight", size] = _sylvester(size)
    if matrix is None or len(matrix) != size or length % size or (order is None) == use.is_permuted:
        raise FileError(f"the files lack the transform {use.name} for {length} channels")
    matrix = matrix if order is None else matrix[order][:, order]
    return matrix.T if use.inverse else matrix


def apply(layer: nn.Module, uses: list[tuple[Transform, Tensor]]) -> None:
    """Our kernels run narrow Sylvester blocks. Others are multiplied into the weight."""
    weight, (first, matrix) = layer.weight, uses[0]
    is_int8, is_narrow = isinstance(weight, Int8Weight), len(matrix) in NARROW_ROTATIONS
    may_run = is_int8 and not weight.rotation and is_narrow and len(uses) == 1 and first.of_input
    if may_run and torch.equal(matrix.float(), _sylvester(len(matrix))):
        rotated = held(weight)._replace(rotation=len(matrix))
        layer.weight = Int8Weight.of(rotated, weight.dtype, weight.sums is not None)
        return
    floats, bias = weight.detach().float().contiguous(), layer.bias
    for use, matrix in uses:
        size = len(matrix)
        blocks = matrix.to(floats) * size**-0.5
        if use.of_input:
            floats = (floats.view(-1, size) @ blocks.T).view(weight.shape)
            continue
        floats = (blocks.T @ floats.view(-1, size, layer.in_features)).view(weight.shape)
        if bias is not None:
            bias.data = (bias.data.float().view(-1, size) @ blocks).flatten().to(bias.dtype)
    rotated = Weight(floats, None, rotation=WIDE_ROTATION)
    new = Int8Weight.of(rotated, weight.dtype) if is_int8 else floats.to(weight.dtype)
    layer.weight = nn.Parameter(new, weight.requires_grad)
