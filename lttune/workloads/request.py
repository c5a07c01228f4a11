"""A workload as a user asks for it: a grid, a file or a model."""

import itertools
import warnings
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from lttune.core.dtypes import dtype_name
from lttune.core.problem import Shape
from lttune.core.resources import cache_path
from lttune.core.variant import SCALES, Variant, asked_variant, checked_form
from lttune.errors import ArgumentError, CacheWarning
from lttune.workloads.grids import check_count, grid, paddle_ms
from lttune.workloads.models import Gemms, model_gemms, names
from lttune.workloads.models.formats import INT8
from lttune.workloads.models.layer import Layer
from lttune.workloads.shape_files import of_dtype, read_shapes, with_ms

# The workload of a call that names none: a few seconds on any GPU.
DEFAULT_MS, DEFAULT_LAYERS = (1, 16, 64, 256, 1024), ((4096, 4096),)

_Form = tuple[str, str, str]
_INT8_FORM = checked_form("int8")


@dataclass(frozen=True)
class Request:
    ms: list[int] | None = None
    ks: list[int] | None = None
    ns: list[int] | None = None
    shapes_file: Path | None = None
    model: str | None = None
    tp: int | None = None
    lm_head: bool = False
    dtype: str | None = None
    bias: bool = False
    scales: str | None = None
    groups: int | None = None
    experts: int | None = None
    separate: bool = False

    def __post_init__(self) -> None:
        if bool(self.ks) != bool(self.ns):
            raise ArgumentError("--k and --n go together")
        if sum(source is not None for source in (self.ks, self.shapes_file, self.model)) > 1:
            raise ArgumentError("give only one of --k with --n, --shapes and --model")
        if self.model is None and (self.tp or self.lm_head or self.separate):
            raise ArgumentError("--tp, --lm-head and --separate need --model")

    def shapes(self, default: list[Shape] | None = None) -> list[Shape]:
        """The shapes asked for. If no layer is named, those of `default`."""
        if self.model is not None:
            return self._at_each_m(self.model_layers())
        variant = asked_variant(self.bias, self.scales or SCALES[0], self.groups, self.experts)
        if self.shapes_file is not None:
            return read_shapes(cache_path(self.shapes_file), self.ms, self.dtype, variant)
        form = checked_form(self.dtype or "int8", "", variant)
        if self.ks and self.ns:
            return grid(self.ms or paddle_ms(), itertools.product(self.ks, self.ns), *form)
        default = default or grid(DEFAULT_MS, DEFAULT_LAYERS, *form)
        return with_ms(of_dtype(default, self.dtype, "the recording"), self.ms)

    def served_shapes(self) -> list[Shape]:
        """The model's shapes in every way that vLLM and lttune.torch may run it.

        Siblings are joined or apart, and vLLM's flag turns fp8 layers into int8.
        """
        layers = self._gemms.layers
        forms = self._forms([*layers, *self._gemms.apart])
        found = self._named(forms)
        if self.dtype is None:
            found |= self._named({x: _INT8_FORM for x in layers if x.format != INT8})
        return self._at_each_m(found)

    def model_layers(self) -> dict[Shape, list[str]]:
        """The model's shapes for one token, each with the names of the layers that have it."""
        forms = self._forms(self._gemms.layers)
        if not self._gemms.mixture and any(forms[x] == _INT8_FORM for x in self._gemms.routed):
            remedy = "its config does not say how many a token chooses, or of how many"
            warnings.warn(
                f"{self.model}: experts are tuned only as dense layers, as {remedy}",
                CacheWarning,
                stacklevel=3,
            )
        return self._named(forms)

    @cached_property
    def _gemms(self) -> Gemms:
        if self.model is None:
            return Gemms([], [], [], None)
        dtype = self.dtype and dtype_name(self.dtype)
        return model_gemms(self.model, self.tp or 1, self.lm_head, self.separate, dtype)

    def _at_each_m(self, layers: Collection[Shape]) -> list[Shape]:
        ms = self.ms or paddle_ms()
        check_count(len(ms) * len(layers))
        return [Shape.checked(m * x.m, x.k, x.n, *x.form) for x in layers for m in ms]

    def _named(self, forms: Mapping[Layer, _Form]) -> dict[Shape, list[str]]:
        """Routed int8 experts are also grouped problems, with a row for each choice of a token."""
        named: dict[Shape, list[str]] = defaultdict(list)
        for layer, form in forms.items():
            named[Shape(1, layer.k, layer.n, *form)].append(names.kind(layer.name))
        if mixture := self._gemms.mixture:
            variant = str(Variant(experts=mixture.experts))
            for x in self._gemms.routed:
                if forms.get(x) == _INT8_FORM:
                    shape = Shape(mixture.top_k, x.k, x.n, variant=variant)
                    named[shape].append(names.kind(x.name))
        return dict(named)

    def _forms(self, layers: Sequence[Layer]) -> dict[Layer, _Form]:
        has_floats = any(layer.format != INT8 for layer in layers)
        return {layer: self._form(layer, has_floats) for layer in layers}

    def _form(self, layer: Layer, has_floats: bool) -> _Form:
        bias, scales = self.bias or layer.has_bias, self.scales or layer.format.tuned_scales
        # In a checkpoint with both dtypes, --bias and --scales are meant for the fp8 layers.
        if has_floats and layer.format == INT8:
            bias, scales = False, SCALES[0]
        variant = asked_variant(bias, scales, self.groups, self.experts)
        return checked_form(layer.format.dtype, "", variant)
