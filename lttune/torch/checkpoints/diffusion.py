"""The files of a diffusers model. They name its tensors as the model does, so none is converted."""

import copy
import json
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from accelerate import init_empty_weights
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers.utils import cached_file

from lttune.core import checkpoint
from lttune.core.checkpoint import Description, Layer
from lttune.core.scheme import Scheme
from lttune.errors import ArgumentError, FileError
from lttune.torch import terms
from lttune.torch.checkpoints import adopting, layout
from lttune.torch.layers import replacing

_STEM = "diffusion_pytorch_model"


def write(
    model: Any, state: dict[str, Tensor], weights: dict[str, Any], folder: Path, arguments: Any
) -> None:
    """`weights` are the int8 ones of `state`. The `arguments` are for `save_pretrained`."""
    if not arguments.get("safe_serialization", True) or arguments.get("use_flashpack"):
        raise ArgumentError("a diffusers model is saved as safetensors alone")
    targets: dict[Scheme, list[str]] = {}
    for key, weight in weights.items():
        targets.setdefault(weight.held.scheme, []).append(key.removesuffix(".weight"))
    # diffusers notes no dtype, and an int8 weight does not show one in the files.
    dtype = {"dtype": str(model.dtype).removeprefix("torch.")}
    in_files = layout.as_named(state, weights)
    twin = copy.copy(model)
    twin.register_to_config(quantization_config=checkpoint.written(targets, [], True, True) | dtype)
    twin.state_dict = lambda: in_files
    type(model).save_pretrained(twin, str(folder), **arguments)


def read(kind: Any, source: str, config: Any, place: Any, arguments: dict[str, Any]) -> Any:
    """`place` says where in `source` the files are. Its floats are as from `from_pretrained`."""
    if others := arguments.keys() - {"dtype", "torch_dtype", "variant"}:
        raise FileError(f"a diffusers model takes no {min(others)}; move or offload it afterwards")
    section = config.pop("quantization_config", None)
    described = Description.read(section)
    if not section:  # Before its gigabytes are fetched.
        described.check_files(())
    dtype = arguments.get("dtype") or arguments.get("torch_dtype") or "auto"
    dtype = section.get("dtype", "float32") if dtype == "auto" else dtype
    dtype = getattr(torch, dtype) if isinstance(dtype, str) else dtype
    with init_empty_weights(), _default_dtype(dtype):
        model = kind.from_config(config)
    files, wanted = _tensors(source, place, arguments.get("variant")), model.state_dict()
    if missing := wanted.keys() - files.keys():
        raise FileError(f"its files lack {min(missing)}")
    described.check_files(scaled := {key for key in files if f"{key}_scale" in files})

    def dtype_of(name: str) -> Any:
        is_exact = set(name.split(".")) & set(model._keep_in_fp32_modules or ())
        return torch.float32 if is_exact else dtype

    floats = {}
    for key, empty in wanted.items():
        if (tensor := files[key]).shape != empty.shape:
            raise FileError(f"{key} has another shape in the files than in the config")
        if key not in scaled:
            if terms.is_wide(empty) and not terms.is_wide(tensor):
                raise FileError(f"{key} is {tensor.dtype}, but the files lack {key}_scale")
            floats[key] = tensor.to(dtype_of(key)) if terms.is_wide(tensor) else tensor
    model.load_state_dict(floats, strict=False, assign=True)
    names = (key.removesuffix(".weight") for key in scaled)
    layers = {name: _stored(name, model.get_submodule(name), files, described) for name in names}
    adopting.replace_layers(model, layers, dtype_of)
    model.register_to_config(_name_or_path=source)
    return model.eval()


def _stored(name: str, layer: nn.Module, files: Any, described: Description) -> adopting.Stored:
    if not replacing.weights_of(layer):
        raise FileError(f"{name} has scales, but is a {type(layer).__name__}")
    values = files[key := f"{name}.weight"]
    its_terms = layout.terms_of(
        key, values.shape, *map(files.get, checkpoint.term_keys(key, files))
    )
    scheme = described.scheme_for(Layer([name], ["Linear"]))
    return scheme, {"weight": layout.weight_of(values, its_terms)}


def _tensors(source: str, place: dict[str, Any], variant: str | None) -> dict[str, Tensor]:
    find, tag = partial(cached_file, source, **place), f".{variant}" if variant else ""
    try:
        index = json.loads(Path(find(f"{_STEM}.safetensors.index{tag}.json")).read_bytes())
    except OSError:  # It is not in shards.
        return dict(load_file(find(f"{_STEM}{tag}.safetensors")))
    shards = map(find, set(index["weight_map"].values()))
    return {key: tensor for shard in shards for key, tensor in load_file(shard).items()}


@contextmanager
def _default_dtype(dtype: torch.dtype) -> Iterator[None]:
    """For the buffers that a model computes as it is built, and does not store."""
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)
