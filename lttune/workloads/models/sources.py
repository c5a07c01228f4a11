"""Where a model's description lies: in a preset, on the disk or on the Hugging Face hub."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from lttune.core.resources import data_folder, user_path
from lttune.errors import ArgumentError, FileError, SetupError, file_errors

# Far above any config, so that a file of weights is refused without being read whole.
MAX_CONFIG_BYTES = 2**24

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)+(?<!\.json)")
_CONFIG, _PIPELINE = "config.json", "model_index.json"
_DENOISER = re.compile(r"(\w+_)?(transformer|unet)(_\d+)?")
_INDEXES = "model.safetensors.index.json", "diffusion_pytorch_model.safetensors.index.json"
_MODELOPT_CONFIG = "hf_quant_config.json"


@dataclass(frozen=True)
class Tensor:
    dtype: str  # As safetensors names it: BF16.
    shape: list[int]


@dataclass(frozen=True)
class Source:
    label: str  # For messages.
    fields: dict[str, Any]  # Empty for a folder that has weights alone.
    folder: Path | None = None
    hub_name: str | None = None  # owner/model, and then any subfolder.

    def tensors(self) -> dict[str, Tensor]:
        """What the headers of the model's safetensors files list. No weight is read or fetched."""
        if self.hub_name:
            return _hub_tensors(self.hub_name)
        return _folder_tensors(self.folder) if self.folder else {}

    def modelopt_config(self) -> Any:
        """Older exports of ModelOpt say how they are quantised in a file of their own."""
        if self.hub_name:
            path = _hub_modelopt_config(self.hub_name)
        else:
            path = self.folder / _MODELOPT_CONFIG if self.folder else None
        return _read_json(path) if path and path.exists() else None


def preset_names() -> list[str]:
    return sorted(path.stem for path in data_folder("shapes").glob("*.json"))


def require(purpose: str, *packages: str) -> None:
    if missing := [package for package in packages if find_spec(package) is None]:
        remedy = " ".join(missing) if "diffusers" in packages else "'lttune[transformers]'"
        raise SetupError(f"{purpose} needs {' and '.join(missing)}: pip install {remedy}")


def locate(name: str) -> list[Source]:
    """The model, or each denoiser of a diffusers pipeline."""
    # The user's own model comes first: downloads are often named like a preset.
    path = user_path(name)
    with file_errors("read", name):
        is_folder = bool(name) and path.is_dir()
        if name and (found := _on_disk(path)):
            return found
    if name.lower() in preset_names():
        return [Source(name, _read_config(data_folder("shapes") / f"{name.lower()}.json"))]
    if is_folder:
        raise FileError(f"{path} has no config.json; give the folder that holds it, or the file")
    if _HUB_NAME.fullmatch(name):
        return _on_hub(name)
    raise ArgumentError(
        f"unknown model {name!r}; the presets are {', '.join(preset_names())}. For any other, "
        "give the path of its config.json or its folder, or its name on the hub, as owner/model"
    )


def _on_disk(path: Path) -> list[Source]:
    if not path.is_dir():
        if not path.exists():
            return []
        if path.name != _PIPELINE:
            return [_local_model(path)]
        return [_local_model(path.parent / part / _CONFIG) for part in _denoisers(path)]
    config, index = path / _CONFIG, path / _PIPELINE
    # Some pipelines have a config.json that describes nothing.
    if index.exists() and not (config.exists() and _is_config(_read_json(config))):
        return _on_disk(index)
    return _on_disk(config) or [Source(str(path), {}, path)] * any(path.glob("*.safetensors"))


def _local_model(config: Path) -> Source:
    # Weights beside a file of another name may be those of another model.
    folder = config.parent if config.name == _CONFIG else None
    return Source(str(config), _read_config(config), folder)


def _on_hub(name: str) -> list[Source]:
    require(f"{name} is no file or folder, and looking for it on the hub", "huggingface_hub")
    try:
        return [_hub_model(name)]
    except FileError as no_model:
        try:
            with _hub_errors(name):
                index = _hub_file(name, _PIPELINE)
        except FileError:
            raise no_model from None
    return [_hub_model(f"{name}/{part}") for part in _denoisers(index)]


def _denoisers(index: Path) -> list[str]:
    """Their subfolders. A part is listed as [library, class], with nulls if it is absent."""
    fields = _read_json(index)
    listed = fields.items() if isinstance(fields, dict) else ()
    parts = [key for key, part in listed if isinstance(part, list) and any(part) and key[:1] != "_"]
    if not (denoisers := list(filter(_DENOISER.fullmatch, parts))):
        raise FileError(
            f"{index} lists no transformer or unet; give the subfolder of the part to tune"
            + f" ({', '.join(parts):.300})" * bool(parts)
        )
    return denoisers


def _is_config(fields: Any) -> bool:
    return isinstance(fields, dict) and not fields.keys().isdisjoint(
        ("model_type", "architectures", "_class_name")
    )


def _read_config(path: Path) -> dict[str, Any]:
    fields: dict[str, Any] = _read_json(path)
    if not _is_config(fields):
        raise FileError(
            f"{path}: there is no model_type or _class_name; "
            "give the config.json of a transformers or diffusers model"
        )
    return fields


def _read_json(path: Path) -> Any:
    with file_errors("read", path), path.open("rb") as file:
        data = file.read(MAX_CONFIG_BYTES + 1)
    if len(data) > MAX_CONFIG_BYTES:
        raise FileError(f"{path}: too large for a config; give the model's config.json")
    try:
        return json.loads(data)
    except json.JSONDecodeError as error:
        raise FileError(
            f"{path}: not valid JSON at line {error.lineno}, column {error.colno} ({error.msg}); "
            "correct it, or download the file again"
        ) from None
    except (ValueError, RecursionError):
        raise FileError(
            f"{path}: not JSON text; give the model's config.json, saved as UTF-8"
        ) from None


def _folder_tensors(folder: Path) -> dict[str, Tensor]:
    if not (paths := _weight_files(folder)):
        return {}
    require(f"reading {paths[0]}", "safetensors")
    from safetensors import SafetensorError, safe_open

    tensors = {}
    for path in paths:
        try:
            with file_errors("read", path), safe_open(path, framework="numpy") as file:
                for name in file.keys():  # noqa: SIM118 (it is no dict)
                    header = file.get_slice(name)
                    tensors[name] = Tensor(header.get_dtype(), header.get_shape())
        except SafetensorError as error:
            raise FileError(f"{path} is damaged or incomplete ({error}); fetch it again") from None
    return tensors


def _weight_files(folder: Path) -> list[Path]:
    """The index says which files a whole checkpoint has, so that a missing one is noticed."""
    paths = sorted(folder.glob("*.safetensors"))
    index = next((folder / name for name in _INDEXES if (folder / name).exists()), None)
    if not paths or not index:
        return paths
    try:
        return sorted({folder / name for name in _read_json(index)["weight_map"].values()})
    except (KeyError, TypeError, AttributeError):
        raise FileError(f"{index} has no weight_map; fetch it again") from None


def _hub_file(name: str, file: str) -> Path:
    from huggingface_hub import hf_hub_download

    owner, model, *subfolders = name.split("/")
    return Path(hf_hub_download(f"{owner}/{model}", "/".join([*subfolders, file])))


def _hub_model(name: str) -> Source:
    with _hub_errors(f"{name} is no file or folder, and its config.json"):
        config = _hub_file(name, _CONFIG)
    return Source(name, _read_config(config), hub_name=name)


def _hub_modelopt_config(name: str) -> Path | None:
    from huggingface_hub.errors import EntryNotFoundError

    with _hub_errors(f"the {_MODELOPT_CONFIG} of {name}"), suppress(EntryNotFoundError):
        return _hub_file(name, _MODELOPT_CONFIG)
    return None


def _hub_tensors(name: str) -> dict[str, Tensor]:
    from huggingface_hub import get_safetensors_metadata
    from huggingface_hub.errors import NotASafetensorsRepoError

    if name.count("/") > 1:  # The client reads no subfolder's headers.
        return {}
    with _hub_errors(f"the safetensors headers of {name}"):
        try:
            files = get_safetensors_metadata(name).files_metadata.values()
        except NotASafetensorsRepoError:
            return {}
    return {key: Tensor(t.dtype, t.shape) for file in files for key, t in file.tensors.items()}


@contextmanager
def _hub_errors(subject: str) -> Iterator[None]:
    try:
        yield
    # The hub's client lets through the errors of whichever HTTP library its version uses.
    except Exception as error:
        cause = " ".join(str(error).split())
        raise FileError(
            f"{subject} cannot be fetched from the hub. Check the name; a gated model needs "
            f"`hf auth login`. The hub's client says: {cause:.400}"
        ) from None
