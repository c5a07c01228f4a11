"""The GEMMs that a model really runs, seen in a forward pass and not read from its modules.

The model has its full size, but each weight is one number, expanded. Products with a weight are
noted and answered with ones. All else runs on the CPU, since routing to experts and many masks
depend on values, which the meta device does not have.
"""

from collections import defaultdict
from dataclasses import dataclass

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

PRODUCTS = {"linear", "matmul", "__matmul__", "mm", "bmm", "addmm", "baddbmm", "einsum"}


@dataclass(frozen=True)
class Gemm:
    weight: str
    k: int  # 0 for a product that is no plain GEMM.
    n: int
    input_id: int


def address(tensor):
    return tensor.untyped_storage().data_ptr()


class Watcher(TorchFunctionMode):
    def __init__(self, model):
        super().__init__()
        self.names = {address(weight): name for name, weight in model.named_parameters()}
        self.gemms = []
        self._inputs = []  # Kept alive, so that no two get one address.

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        tensors = [arg for arg in (*args, *kwargs.values()) if isinstance(arg, torch.Tensor)]
        if name in ("to", "float", "type", "contiguous") and address(tensors[0]) in self.names:
            return tensors[0]
        if name not in PRODUCTS:
            return function(*args, **kwargs)
        a, b = tensors[1:3] if name in ("addmm", "baddbmm") else (*tensors, None)[:2]
        if b is None or not {address(a), address(b)} & self.names.keys():
            return function(*args, **kwargs)
        x, weight = (a, b) if address(b) in self.names else (b, a)
        if name == "einsum" or weight.ndim < 2:
            k, n = 0, 0
        elif name == "linear" or weight is a:
            n, k = weight.shape[-2:]
        else:
            k, n = weight.shape[-2:]
        self._inputs.append(x)
        # A product with a bare vector, such as a learned query, is no GEMM.
        if name == "linear" or n != 1:
            self.gemms.append(Gemm(self.names[address(weight)], k, n, x.data_ptr()))
        if name == "linear":
            return torch.ones(*x.shape[:-1], n, dtype=x.dtype)
        on_meta = [arg.to("meta") if isinstance(arg, torch.Tensor) else arg for arg in args]
        return torch.ones(function(*on_meta, **kwargs).shape, dtype=x.dtype)


def hollow_out(model):
    """Give a model on the meta device tensors that have values, but take next to no memory."""
    for module in model.modules():
        for name, weight in list(module.named_parameters(recurse=False)):
            one = torch.full((), 0.01 if weight.is_floating_point() else 0, dtype=weight.dtype)
            module._parameters[name] = nn.Parameter(one.expand(weight.shape), requires_grad=False)
        for name, buffer in list(module.named_buffers(recurse=False)):
            module._buffers[name] = torch.zeros((), dtype=buffer.dtype).expand(buffer.shape)


def gemms_of(model, **inputs):
    hollow_out(model)
    with torch.no_grad(), Watcher(model) as watcher:
        model.eval()(**inputs)
    return watcher.gemms


def by_input(gemms):
    """The GEMMs that could be one: those of one module on the same tensor."""
    groups = defaultdict(dict)
    for gemm in gemms:
        parent = gemm.weight.removesuffix(".weight").rpartition(".")[0]
        groups[parent, gemm.input_id, gemm.k][gemm.weight] = gemm
    return [list(group.values()) for group in groups.values()]
