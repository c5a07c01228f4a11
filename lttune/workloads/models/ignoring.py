"""The layers that a quantised checkpoint keeps in floats."""

import fnmatch
import re
from collections.abc import Mapping
from typing import Any

# compressed-tensors and ModelOpt, AWQ and fp8, vLLM's fp8, bitsandbytes, ModelOpt, Quark.
_LISTS = (
    "ignore",
    "modules_to_not_convert",
    "ignored_layers",
    "llm_int8_skip_modules",
    "exclude_modules",
    "exclude",
)
SECTIONS = ("quantization_config", "compression_config")
# Versions of transformers nest a multimodal model's parts differently under these names.
_WRAPPERS = {"model", "language_model", "vision_model"}


class Ignored:
    """Says whether a config's list names a layer, or a module above it. Raises ValueError."""

    def __init__(self, fields: Mapping[str, Any]) -> None:
        self._names: set[str] = set()
        self._patterns: list[re.Pattern[str]] = []
        for entry in _entries(fields):
            if entry.startswith("re:"):
                try:
                    self._patterns.append(re.compile(entry.removeprefix("re:")))
                except re.error as error:
                    raise ValueError(f"the ignored {entry!r} is no pattern: {error}") from None
            elif "*" in entry:
                self._patterns.append(re.compile(fnmatch.translate(entry)))
            else:
                self._names |= {entry, _unwrapped(entry)}

    def __contains__(self, name: str) -> bool:
        if not self._names and not self._patterns:
            return False
        return any(map(self._matches, {name, name.removeprefix("model."), _unwrapped(name)}))

    def _matches(self, name: str) -> bool:
        words = name.split(".")
        # `mlp.gate` holds at any depth. A numbered entry is a whole path, as each tower has its
        # own `layers.0`.
        runs = (
            ".".join(words[start:stop])
            for stop in range(1, len(words) + 1)
            for start in range(stop)
            if start == 0 or not any(map(str.isdecimal, words[start:stop]))
        )
        return not self._names.isdisjoint(runs) or any(p.match(name) for p in self._patterns)


def _entries(fields: Mapping[str, Any]) -> list[str]:
    owners = [owner for owner in (fields, fields.get("text_config")) if isinstance(owner, dict)]
    sections = [o[key] for o in owners for key in SECTIONS if isinstance(o.get(key), dict)]
    entries = []
    for section in sections:
        for key in _LISTS:
            listed = section.get(key) or []
            if not isinstance(listed, list) or not all(isinstance(name, str) for name in listed):
                raise ValueError(f"{key} in the quantization_config must be a list of names")
            entries += listed
    return entries


def _unwrapped(name: str) -> str:
    return ".".join(word for word in name.split(".") if word not in _WRAPPERS)
