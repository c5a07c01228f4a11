"""The linear layers of a model, from a preset or a config.json, on one of several GPUs."""

import json
from pathlib import Path

from lttune.core.problem import checked_size
from lttune.core.resources import data_folder
from lttune.errors import ArgumentError, FileError, file_errors
from lttune.workloads.models.families import Attention, Config, Family, LatentAttention, identify

# Far above any config, so that a file of weights is refused without being read whole.
MAX_CONFIG_BYTES = 2**24

Layers = list[tuple[int, int]]


def preset_names() -> list[str]:
    return sorted(path.stem for path in data_folder("shapes").glob("*.json"))


def model_layers(name: str, tp: int = 1, lm_head: bool = False) -> Layers:
    """(K, N) of the attention's layers, each MLP's and the head's, on one of `tp` GPUs.

    `name` is a preset, a Hugging Face config.json or its folder.
    """
    with file_errors("read", name):
        path = _config_path(name)
    try:
        family, config = identify(_read_json(path))
        attention, widths = family.attention(config), family.mlp_widths(config)
        choices = _tp_choices(attention, widths)
        if tp in choices:
            return _layers(family, config, attention, widths, tp, lm_head)
    except ValueError as error:
        raise FileError(f"{path}: {error}") from None
    listed = ", ".join(map(str, choices))
    raise ArgumentError(
        f"{name} cannot be split {tp} ways, as each GPU needs an equal share of its "
        f"{attention.heads} heads, its KV heads and its MLPs; tp can be {listed}"
    )


def _config_path(name: str) -> Path:
    # The user's own model comes first: downloads are often named like a preset.
    path = Path(name)
    config = path / "config.json" if path.is_dir() else path
    if name and config.exists():
        return config
    if name.lower() in preset_names():
        return data_folder("shapes") / f"{name.lower()}.json"
    if name and path.is_dir():
        raise FileError(f"{path} has no config.json; give the folder that holds it, or the file")
    raise ArgumentError(
        f"unknown model {name!r}; the presets are {', '.join(preset_names())}. "
        "For any other, download its config.json and give the path of that file or its folder"
    )


def _read_json(path: Path) -> object:
    with file_errors("read", path), path.open("rb") as file:
        data = file.read(MAX_CONFIG_BYTES + 1)
    if len(data) > MAX_CONFIG_BYTES:
        raise ValueError("too large for a config; give the model's config.json")
    try:
        return json.loads(data)
    except json.JSONDecodeError as error:
        raise ValueError(
            f"not valid JSON at line {error.lineno}, column {error.colno} ({error.msg}); "
            "correct it, or download the model's config.json again"
        ) from None
    except (ValueError, RecursionError):
        raise ValueError("not JSON text; give the model's config.json, saved as UTF-8") from None


def _tp_choices(attention: Attention | LatentAttention, widths: list[int]) -> list[int]:
    kv_heads = attention.kv_heads if isinstance(attention, Attention) else 1
    return [
        tp
        for tp in range(1, attention.heads + 1)
        if not any(size % tp for size in (attention.heads, *widths))
        and (kv_heads % tp == 0 or tp % kv_heads == 0)
    ]


def _layers(
    family: Family,
    config: Config,
    attention: Attention | LatentAttention,
    widths: list[int],
    tp: int,
    lm_head: bool,
) -> Layers:
    hidden = config.hidden
    if isinstance(attention, Attention):
        layers = _attention_layers(attention, hidden, tp)
    else:
        layers = _latent_layers(attention, hidden, tp)
    for width in widths:
        layers += [(hidden, (2 if family.gated else 1) * width // tp), (width // tp, hidden)]
    if lm_head:
        if family.head_transform:
            layers.append((hidden, hidden))
        layers.append((hidden, -(-config.size("vocab_size") // tp)))
    try:
        return [(checked_size("K", k), checked_size("N", n)) for k, n in layers]
    except ArgumentError as error:
        raise ValueError(f"a layer is too large ({error}); check the sizes") from None


def _attention_layers(attention: Attention, hidden: int, tp: int) -> Layers:
    queries = attention.heads // tp * attention.head_size
    # With more GPUs than KV heads, each has a copy.
    keys = max(1, attention.kv_heads // tp) * attention.head_size
    return [(hidden, queries + 2 * keys), (queries, hidden)]


def _latent_layers(attention: LatentAttention, hidden: int, tp: int) -> Layers:
    heads = attention.heads // tp
    return [
        # The fused projection down to the low ranks has no heads, so every GPU holds all of it.
        (hidden, attention.q_rank + attention.kv_rank + attention.rope_size),
        (attention.q_rank or hidden, heads * (attention.nope_size + attention.rope_size)),
        (attention.kv_rank, heads * (attention.nope_size + attention.value_size)),
        (heads * attention.value_size, hidden),
    ]
