"""The layers that a quantisation config names, in a list such as `ignore` or `targets`."""

import fnmatch
import re
from collections.abc import Iterator, Mapping
from typing import Generic, TypeVar

from lttune.workloads.models import names

_Value = TypeVar("_Value")

# The same layer lies under these names or not, by the model's class and transformers' version.
_WRAPPERS = {"model", "language_model", "vision_model", "transformer", "bert"}
# A multimodal model's language model: in transformers, and in published files.
_LANGUAGE_MODEL, _IN_FILES = "model.language_model.", ("language_model.model.", "model.")
_LINEAR_CLASS = re.compile(r"([A-Z]\w*)?Linear|Conv1D")
_EXPERTS_CLASS = re.compile(r"[A-Z]\w*(Experts|MoE)")


class Selection(Generic[_Value]):
    """A value for each entry: a layer's name, a name with `*`, `re:` and a pattern, or a class.

    With `blocks`, a name stands for all that is inside it too. Raises ValueError.
    """

    def __init__(self, entries: Mapping[str, _Value], *, blocks: bool = False) -> None:
        self._blocks = blocks
        self._names: dict[str, _Value] = {}
        self._patterns: list[tuple[re.Pattern[str], _Value]] = []
        self._linear: _Value | None = None
        self._experts: _Value | None = None
        for entry, value in entries.items():
            if entry.startswith("re:") or "*" in entry:
                self._patterns.append((self._pattern(entry), value))
            elif _LINEAR_CLASS.fullmatch(entry):
                self._linear = value
            elif _EXPERTS_CLASS.fullmatch(entry):
                self._experts = value
            else:
                self._names |= {entry: value, _unwrapped(entry): value}

    def _pattern(self, entry: str) -> re.Pattern[str]:
        if not entry.startswith("re:"):
            globs = [entry, f"{entry}.*"] if self._blocks else [entry]
            return re.compile("|".join(map(fnmatch.translate, globs)))
        try:
            return re.compile(entry.removeprefix("re:"))
        except (re.error, OverflowError) as error:
            raise ValueError(f"{entry!r} is no pattern: {error}") from None

    def get(self, name: str) -> _Value | None:
        """As in compressed-tensors, a name goes before a pattern, and a pattern before a class."""
        own = names.aliases(name) if self._names or self._patterns else []
        spellings = [spelling for alias in own for spelling in _spellings(alias)]
        for spelling in spellings if self._names else ():
            for key in _runs(spelling) if self._blocks else [spelling]:
                if key in self._names:
                    return self._names[key]
        for pattern, value in self._patterns:
            # A pattern for what a name lacks would match any spelling that omits that part.
            if any(map(pattern.match, own if "(?!" in pattern.pattern else spellings)):
                return value
        return (names.is_routed(name) and self._experts) or self._linear


def _spellings(name: str) -> list[str]:
    moved = (name.replace(_LANGUAGE_MODEL, prefix) for prefix in _IN_FILES)
    return list(dict.fromkeys([name, *moved, name.removeprefix("model."), _unwrapped(name)]))


def _runs(name: str) -> Iterator[str]:
    """`mlp.gate` holds at any depth. `layers.0` is a whole path, as each tower has its own."""
    words = name.split(".")
    for stop in range(1, len(words) + 1):
        for start in range(stop):
            if start == 0 or not any(map(str.isdecimal, words[start:stop])):
                yield ".".join(words[start:stop])


def _unwrapped(name: str) -> str:
    return ".".join(word for word in name.split(".") if word not in _WRAPPERS)
