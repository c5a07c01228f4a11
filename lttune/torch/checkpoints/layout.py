"""Where a model's tensors lie in its files: transformers renames, splits and stacks some weights.

What belongs to a weight must go the same way. So it travels under the weight's own name, as a
matrix of terms that has a row for each of the weight's rows.
"""

import copy
from collections import defaultdict
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from transformers import core_model_loading as converting
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming
from transformers.modeling_utils import remove_tied_weights_from_state_dict

from lttune.core.checkpoint import LAYER_TERMS, Layer
from lttune.core.layer import Weight
from lttune.errors import FileError
from lttune.torch.layers.experts import are_experts


def terms_of(key: str, shape: torch.Size, *values: Any) -> Tensor:
    """For weights of this shape, from their scales and the LAYER_TERMS. NaN is an absent one."""
    given = [torch.nan if value is None else value for value in values]
    scale, *others = (torch.as_tensor(each, dtype=torch.float32, device="cpu") for each in given)
    if scale.numel() not in (1, shape[:-1].numel()) or any(each.numel() != 1 for each in others):
        raise FileError(f"scales {list(scale.shape)} do not fit {key}, {list(shape)}")
    columns = torch.broadcast_tensors(*map(torch.flatten, (scale, *others)))
    return torch.stack(columns, 1).expand(shape[:-1].numel(), -1).reshape(*shape[:-1], -1)


def weight_of(w: Tensor, terms: Tensor) -> Weight:
    """The inverse of `terms_of`."""
    if terms.shape != (*w.shape[:-1], 1 + len(LAYER_TERMS)):
        raise FileError("its scales do not lie along its output channels")
    others = terms.flatten(0, -2)[:, 1:]
    if not others.isclose(others[0], 0, 0, equal_nan=True).all():
        raise FileError("its parts quantise their input in different ways")
    x_scale, zero_point, rotation = (None if t.isnan() else t[None] for t in others[0])
    return Weight(w, terms[..., 0], None, x_scale, zero_point, False, int(rotation or 0))


class Layout:
    """From the files to a model, as `from_pretrained` goes with these conversions."""

    def __init__(self, model: nn.Module, conversions: list[Any]) -> None:
        self._model, self._state = model, model.state_dict()
        conversions = copy.deepcopy(conversions)  # They remember what they have seen.
        self._renamings = [each for each in conversions if isinstance(each, WeightRenaming)]
        self._converters = [each for each in conversions if each not in self._renamings]

    def place(self, key: str) -> tuple[str, str | None]:
        """The model's key for one of the files', and the pattern of the converter between them."""
        within = self._model.base_model_prefix, self._state
        own, pattern = converting.rename_source_key(key, self._renamings, self._converters, *within)
        return (key, None) if own not in self._state and key in self._state else (own, pattern)

    def has(self, key: str) -> bool:
        return self.place(key)[0] in self._state

    def layers(self, keys: list[str]) -> dict[str, Layer]:
        """Each of the model's modules, with the names that these keys give it."""
        names, layers = defaultdict(set), {}
        for key in keys:
            names[self.place(key)[0].rpartition(".")[0]].add(key.rpartition(".")[0])
        for name, module in self._model.named_modules(remove_duplicate=False):
            is_stack = are_experts(module)  # A config knows them as linear layers.
            classes = [kind.__name__ for kind in type(module).__mro__] + ["Linear"] * is_stack
            layers[name] = Layer({name, *names[name], *[f"{name}.0.gate_proj"] * is_stack}, classes)
        return layers

    def to_model(self, in_files: dict[str, Tensor]) -> dict[str, Tensor]:
        by_pattern = {p: each for each in self._converters for p in each.source_patterns}
        state, waiting = {}, dict[str, Any]()
        for key in sorted(in_files, key=converting.dot_natural_key):
            own, pattern = self.place(key)
            if pattern is None or own not in self._state:
                state[own] = in_files[key]
            else:
                waiting[own] = waiting.get(own) or copy.deepcopy(by_pattern[pattern])
                waiting[own].add_tensor(own, key, pattern, in_files[key])
        for own, converter in waiting.items():
            made = converter.convert(own, model=self._model, config=self._model.config)
            state |= {key: t[0] if isinstance(t, list) else t for key, t in made.items()}
        return state


def in_files(
    model: nn.Module, state: dict[str, Tensor], weights: dict[str, Any], is_original: bool
) -> tuple[dict[str, Tensor], bool]:
    """What the files hold, and False if it cannot lie as in the original ones though it should."""
    dropped = {*weights, *(model._keys_to_ignore_on_save or ())}
    floats = {key: tensor for key, tensor in state.items() if key not in dropped}
    values, found = _parted(remove_tied_weights_from_state_dict(floats, model), weights)
    with suppress(Exception):  # Each of transformers' operations has its own way to refuse terms.
        if is_original:
            return _joined(*_reverted(model, values, found)), True
    return _joined(values, found), not is_original


def as_named(state: dict[str, Tensor], weights: dict[str, Any]) -> dict[str, Tensor]:
    """What the files hold if they lie as the model does."""
    return _joined(*_parted(state, weights))


def _parted(state: dict[str, Tensor], weights: dict[str, Any]) -> tuple[Any, Any]:
    """`state` with the 8-bit values of these weights, and their terms."""
    values, found = dict(state), {}
    for key, w in weights.items():
        # A channel of zeros has the scale 0, by which other readers would divide.
        scale = w.scale.where((w.scale != 0) | w.qdata.view(torch.int8).any(-1), 1).cpu()
        others = w.input_scale, w.input_zero_point, w.rotation or None
        values[key], found[key] = w.qdata.cpu(), terms_of(key, w.qdata.shape, scale, *others)
    return values, found


def _reverted(model: nn.Module, values: dict[str, Tensor], found: dict[str, Tensor]) -> list[Any]:
    """Raises unless `from_pretrained` would undo it."""
    lying = Layout(model, get_model_conversion_mapping(model))
    there = [converting.revert_weight_conversion(model, each) for each in (values, found)]
    back = lying.to_model({key: tensor.to("meta") for key, tensor in there[0].items()})
    if any((back[key].shape, back[key].dtype) != (t.shape, t.dtype) for key, t in values.items()):
        raise FileError("transformers would not read what it writes")
    torch.testing.assert_close(lying.to_model(there[1]), found, rtol=0, atol=0, equal_nan=True)
    return there


def _joined(values: dict[str, Tensor], found: dict[str, Tensor]) -> dict[str, Tensor]:
    tensors, seen = {key: tensor.contiguous() for key, tensor in values.items()}, set()
    for key, its_terms in found.items():
        weight, layer = weight_of(values[key], its_terms), key.rpartition(".")[0]
        if (address := tensors[key].data_ptr()) in seen:  # One layer may have several names.
            tensors[key] = tensors[key].clone()
        seen.add(address)
        tensors[f"{key}_scale"] = weight.w_scale[..., None].contiguous().clone()
        others = weight.x_scale, weight.x_zero_point, weight.rotation or None
        for (name, dtype), value in zip(LAYER_TERMS.items(), others, strict=True):
            if value is not None:
                tensors[f"{layer}.{name}"] = torch.tensor([value]).to(getattr(torch, dtype))
    return tensors
