"""How a checkpoint is quantised: the format of each layer, and which stay in floats."""

from lttune.core.checkpoint import SECTIONS
from lttune.workloads.models.formats import INT8, Format
from lttune.workloads.models.methods import (
    FLOATS,
    Section,
    Targets,
    checked_names,
    checked_object,
    targets_of,
)
from lttune.workloads.models.selection import Selection
from lttune.workloads.models.sources import Source

# compressed-tensors and ModelOpt, AWQ and fp8, vLLM's fp8, bitsandbytes, ModelOpt, Quark.
_IGNORE_LISTS = (
    "ignore",
    "modules_to_not_convert",
    "ignored_layers",
    "llm_int8_skip_modules",
    "exclude_modules",
    "exclude",
)
# What tells the method of a config that does not name it.
_TELLTALES = {
    "quant_algo": "modelopt",
    "config_groups": "compressed-tensors",
    "load_in_4bit": "bitsandbytes",
    "load_in_8bit": "bitsandbytes",
}


class Quantization:
    """A float model counts as int8, which is what lttune makes of it. Raises ValueError."""

    def __init__(self, source: Source) -> None:
        sections = _sections(source)
        listed = (checked_names(s.get(key), key) for s in sections for key in _IGNORE_LISTS)
        self._ignored = Selection({name: True for names in listed for name in names}, blocks=True)
        section = next(filter(_method, sections), {})
        self._targets, self.formats = Selection(_targets(section)), formats_of(section)

    def format_of(self, name: str) -> Format | None:
        """None for a layer that stays in floats."""
        if self._ignored.get(name):
            return None
        found = self._targets.get(name) if self.formats else INT8
        return None if found == FLOATS else found


def formats_of(section: Section) -> list[Format]:
    """All that a quantization_config names, whether or not the model has such a layer."""
    return [found for found in _targets(_flattened(section)).values() if found != FLOATS]


def _targets(section: Section) -> Targets:
    return targets_of(method, section) if (method := _method(section)) else {}


def _sections(source: Source) -> list[Section]:
    owners = [own for own in (source.fields, source.fields.get("text_config")) if type(own) is dict]
    found = [checked_object(owner.get(key), key) for owner in owners for key in SECTIONS]
    if not any(found):
        found = [checked_object(source.modelopt_config(), "hf_quant_config.json")]
    return [_flattened(section) for section in found]


def _flattened(section: Section) -> Section:
    """ModelOpt and early compressed-tensors put the description one level down."""
    for key in "quantization", "quantization_config":
        section = {**section, **checked_object(section.get(key), key)}
    return section


def _method(section: Section) -> str | None:
    if method := section.get("quant_method"):
        return str(method).lower()
    told = (method for key, method in _TELLTALES.items() if key in section)
    return next(told, "a method without a name" if section.keys() - _IGNORE_LISTS else None)
