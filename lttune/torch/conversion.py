"""Replacing a model's linear layers."""

from collections.abc import Collection

from torch import nn

from lttune.torch.layer import FilePath, Int8Linear

_HEAD_NAMES = ("lm_head", "head", "output", "classifier")


def convert(
    model: nn.Module,
    *,
    head: bool = False,
    skip: Collection[str] = (),
    cache: FilePath | None = None,
) -> nn.Module:
    """Replace each nn.Linear of `model` with an Int8Linear, in place, and return the model.

    The output head stays unless `head` is true: the model's `get_output_embeddings()`, or its own
    child named lm_head, head, output or classifier. So do the layers in `skip`, given by their
    full name or its last part, and subclasses of nn.Linear, whose owners may read their weights.
    """
    if type(model) is nn.Linear:
        return Int8Linear.from_linear(model, cache=cache)
    skipped = {skip} if isinstance(skip, str) else set(skip)
    heads = [getattr(model, name, None) for name in _HEAD_NAMES]
    heads += [model.get_output_embeddings()] if hasattr(model, "get_output_embeddings") else []
    places: dict[nn.Module, list[str]] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        stays = {name, name.rpartition(".")[2]} & skipped or (not head and module in heads)
        if type(module) is nn.Linear and not stays:
            places.setdefault(module, []).append(name)
    # One at a time, so that each layer's old weights are freed before the next is made.
    while places:
        linear, names = places.popitem()
        layer = Int8Linear.from_linear(linear, cache=cache)
        for name in names:
            model.set_submodule(name, layer)
    return model
