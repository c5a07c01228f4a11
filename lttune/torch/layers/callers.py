"""What the call stack says of who is using a layer.

Hooks on a layer's owners could tell the same, but would slow every call for the sake of a rare one.
"""

import inspect
import sys
from collections.abc import Iterator
from types import FrameType

from torch import nn

from lttune.errors import ArgumentError


def _frames() -> Iterator[FrameType]:
    """From the innermost frame outside this package, outwards."""
    frame, is_ours = inspect.currentframe(), True
    while frame:
        is_ours = is_ours and frame.f_globals.get("__package__") == __package__
        if not is_ours:
            yield frame
        frame = frame.f_back


def is_float_code() -> bool:
    """Whether the nearest method on the stack is a module's, and knows nothing of int8.

    int8 weights mean nothing without their scales, so code that knows of them names those too.
    """
    for frame in _frames():
        code = frame.f_code
        if "weight_scale" in code.co_names or code.co_name == "get_buffer":
            return False
        if "self" in (*code.co_varnames, *code.co_freevars):
            return isinstance(frame.f_locals.get("self"), nn.Module)
    return False


def refuse_save_pretrained(key: str) -> None:
    """Raise if transformers' own `save_pretrained` is running, which knows nothing of int8."""
    modeling = sys.modules.get("transformers.modeling_utils")
    if modeling is not None and any(
        frame.f_code.co_name == "save_pretrained" and frame.f_globals is vars(modeling)
        for frame in _frames()
    ):
        remedy = "call lttune.torch.save(model, folder)"
        raise ArgumentError(f"{key} is int8, and from_pretrained would misread it; {remedy}")
