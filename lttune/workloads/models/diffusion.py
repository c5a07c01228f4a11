"""Building a diffusers model on the meta device, and reading the layers that `convert` replaces.

This module imports diffusers. Only the process that `building` starts may import it.
"""

import json
from collections.abc import Mapping
from typing import Any

import diffusers
import torch
from torch import nn

from lttune.workloads.models.building import BuildError, build_errors
from lttune.workloads.models.layer import Layer, Model
from lttune.workloads.models.stacks import small_layers


def read_model(fields: Mapping[str, Any]) -> Model:
    model_class = _model_class(fields["_class_name"])
    with build_errors("diffusers", model_class), torch.device("meta"):
        model = model_class.from_config(dict(fields))
    linears = {name: m for name, m in model.named_modules() if type(m) is nn.Linear}
    # Like a head, they stay in float unless they are asked for.
    small = small_layers(model, {m: [m.weight.shape] for m in linears.values()})
    layers = [
        Layer(name, m.in_features, m.out_features, is_head=m in small, has_bias=m.bias is not None)
        for name, m in linears.items()
    ]
    return Model(layers)


def _model_class(name: Any) -> Any:
    """One of diffusers' own. `auto_map`, which names remote code, is never read."""
    found: Any = getattr(diffusers, str(name), None)
    bases = diffusers.ModelMixin, diffusers.ConfigMixin
    if isinstance(found, type) and all(issubclass(found, base) for base in bases):
        return found
    raise BuildError(
        f"diffusers {diffusers.__version__} has no model with the _class_name "
        f"{json.dumps(name):.60}"
    )
