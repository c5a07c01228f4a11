"""The launch of cuda_src/gather/route.cu, which sorts the experts that tokens chose."""

import math
from collections.abc import Callable

from lttune.core.call import Operands
from lttune.core.grouped_call import Choices, GroupedCall
from lttune.cuda.driver import Gpu
from lttune.cuda.functions import Function
from lttune.cuda.nvrtc import Build
from lttune.kernels.binding import Bound

BUILD = Build("gather/route")
# The fields of the struct Sorted.
LATE = ("sorted.groups", "sorted.slots")
_THREADS, _HEIGHTS, _HEIGHT_STEP, _GROUP_BYTES = 1024, 10, 16, 16  # As in route.cu.
_MAX_BLOCKS = 64


def most_tiles(choices: Choices, height: int) -> int:
    """Each group, and the slots without one, may end in a part of a tile."""
    return choices.slots // height + min(choices.group_count + 1, choices.slots)


def _list_bytes(choices: Choices) -> int:
    return _GROUP_BYTES * (1 + most_tiles(choices, _HEIGHT_STEP))


def sorted_bytes(choices: Choices) -> int:
    """The lists of all heights, and then the slots."""
    return _HEIGHTS * _list_bytes(choices) + 4 * choices.slots


def bind(gpu: Gpu, choices: Choices) -> Callable[[int, tuple[int, ...]], None]:
    """It takes a stream, and the addresses of the experts and of their sorted form."""
    blocks, list_bytes = min(_MAX_BLOCKS, math.ceil(choices.slots / _THREADS)), _list_bytes(choices)
    fields = choices._asdict() | {"list_length": list_bytes // _GROUP_BYTES}
    function = Function(gpu, BUILD, _THREADS, dependent=True)
    launch = function.launcher(blocks, ("experts", "lists", "sorted"), fields)
    return lambda stream, at: launch(stream, (*at, at[1] + _HEIGHTS * list_bytes))


def after_sorting(
    gpu: Gpu,
    call: GroupedCall,
    height: int,
    launch_kernel: Callable[[int, tuple[int, int], Operands[int]], None],
) -> Bound:
    """Give a kernel the addresses that LATE names. Unless the caller has sorted, do that first."""
    choices = call.choices
    list_bytes, sort = _list_bytes(choices), None if call.is_sorted else bind(gpu, choices)
    own_list, slots = (height // _HEIGHT_STEP - 1) * list_bytes, _HEIGHTS * list_bytes

    def launch(stream: int, at: Operands[int], scratch: int) -> None:
        if sort:
            sort(stream, (at.rules, scratch))
        start = scratch if sort else at.sorted_rules
        launch_kernel(stream, (start + own_list, start + slots), at)

    return Bound(launch, sorted_bytes(choices) if sort else 0)
