"""Replacing a model's linear layers."""

import logging
import warnings
from collections import Counter
from collections.abc import Collection
from fnmatch import fnmatchcase

from torch import nn

from lttune.core.resources import FilePath
from lttune.errors import ArgumentError
from lttune.torch.checkpoints import saving, simulated
from lttune.torch.fusion.owning import join_siblings
from lttune.torch.layers import experts, replacing, terms
from lttune.torch.layers.experts import Int8Experts
from lttune.torch.layers.int8 import Int8Linear, Layer, use_cache

_HEAD_NAMES = ("lm_head", "head", "output", "classifier")
_TOO_LATE_TO_ROTATE = "rotate=True needs float weights, and this model's are quantised"
_log = logging.getLogger("lttune")


def convert(
    model: nn.Module,
    *,
    head: bool = False,
    skip: Collection[str] = (),
    cache: FilePath | None = None,
    rotate: bool = False,
    fuse: bool = False,
    glue: bool = False,
) -> nn.Module:
    """Replace each linear layer of `model` with an Int8Linear, in place, and return the model.

    transformers' stacked experts become int8 too.

    The output head stays unless `head` is true: the model's `get_output_embeddings()`, or its own
    child named lm_head, head, output or classifier. So do the layers and blocks in `skip`, whose
    names may hold the shell's wildcards. `rotate` spreads outliers over their neighbours before
    rounding. `fuse` runs siblings that read the same input as one GEMM, with the same result.
    `glue` does that, and also moves the RMSNorm before such a GEMM and the gate after it into our
    kernels, which round those less often.

    A compressed-tensors model that transformers has loaded gets the layers of its checkpoint.
    """

    def quantized(linear: nn.Module) -> Layer:
        if experts.are_replaceable(linear):
            return Int8Experts(linear, rotate)
        weight, scale = terms.quantized(replacing.matrix(linear), rotate)
        return Int8Linear(weight, scale, linear.bias, cache=cache, rotate=rotate)

    if replacing.is_replaceable(model):
        return quantized(model)
    if isinstance(model, nn.Linear) and simulated.is_checkpoint(model):
        return convert(nn.Sequential(model), cache=cache, rotate=rotate)[0]
    skipped = _skipped(model, [skip] if isinstance(skip, str) else skip)
    if simulated.is_checkpoint(model):
        if rotate:
            raise ArgumentError(_TOO_LATE_TO_ROTATE)
        simulated.adopt(model, skipped)
        kept = set(_modules(model))
    else:
        kept = skipped if head else skipped | _heads(model)
        places: dict[int, list[str]] = {}
        for name, module in _modules(model).items():
            is_known = replacing.is_replaceable(module) or experts.are_replaceable(module)
            if name and name not in kept and is_known:
                places.setdefault(id(module), []).append(name)
        layers = (module for module in model.modules() if isinstance(module, Layer))
        if rotate and not places and not all(layer.rotate for layer in layers):
            raise ArgumentError(_TOO_LATE_TO_ROTATE)
        # Only by name, so that each layer's old weights are freed before the next is made.
        for names in places.values():
            replacing.replace(model, names, quantized)
    use_cache(model, cache)
    saving.redirect_save_pretrained(model)
    _report_share(model, kept)
    if fuse or glue:
        join_siblings(model, glue)
    return model


def _modules(model: nn.Module) -> dict[str, nn.Module]:
    return dict(model.named_modules(remove_duplicate=False))


def _heads(model: nn.Module) -> set[str]:
    heads = [getattr(model, name, None) for name in _HEAD_NAMES]
    heads += [model.get_output_embeddings()] if hasattr(model, "get_output_embeddings") else []
    return {name for name, module in _modules(model).items() if any(module is h for h in heads)}


def _skipped(model: nn.Module, patterns: Collection[str]) -> set[str]:
    """The modules whose name has a run of whole parts that matches one of the patterns."""
    names, skipped = list(_modules(model)), set()
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise ArgumentError(f"skip must hold names, such as 'mlp.down_proj', not {pattern!r}")
        found = {name for name in names if fnmatchcase(f".{name}.", f"*.{pattern}.*")}
        if not found:
            warnings.warn(f"skip: {pattern!r} matches no part of the model", stacklevel=3)
        skipped |= found
    return skipped


def _report_share(model: nn.Module, kept: set[str]) -> None:
    """Embeddings and vectors do not count: no GEMM reads them."""
    converted, total = 0, 0
    missed: Counter[str] = Counter()
    for name, module in model.named_modules():
        if isinstance(module, Int8Linear):
            converted += module.in_features * module.out_features
        elif isinstance(module, Int8Experts):
            converted += sum(module.get_buffer(name).numel() for name in experts.STACKS)
        elif not isinstance(module, nn.Embedding | nn.EmbeddingBag):
            matrices = (p for p in module.parameters(recurse=False) if not nn.parameter.is_lazy(p))
            size = sum(p.numel() for p in matrices if p.dim() > 1)
            total += size
            missed[type(module).__name__] += 0 if name in kept else size
    share = f"{converted / max(converted + total, 1):.0%} of the model's weights are int8"
    _log.info("%s, not counting embeddings", share)
    if missed.total() > converted:
        ((kind, _),) = missed.most_common(1)
        warnings.warn(f"only {share}: convert cannot replace {kind}", stacklevel=3)
