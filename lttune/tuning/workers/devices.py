"""The GPUs that `--devices` names. Its numbers count those that CUDA_VISIBLE_DEVICES leaves."""

import os
from collections.abc import Sequence

from lttune.cuda import driver
from lttune.errors import ArgumentError

ALL = "all"
Devices = Sequence[int] | str


def visible_devices(devices: Devices, is_replay: bool) -> dict[int, str]:
    """For each chosen number, the CUDA_VISIBLE_DEVICES under which a process sees it alone.

    A replay uses no GPU, so it may name any.
    """
    listed = os.environ.get("CUDA_VISIBLE_DEVICES", "").replace(",", " ").split()
    if isinstance(devices, str):
        devices = range(len(listed) or 1) if is_replay else range(driver.gpu_count())
    elif not is_replay and max(devices) >= (count := driver.gpu_count()):
        among = f" (CUDA_VISIBLE_DEVICES is {','.join(listed)})" if listed else ""
        raise ArgumentError(
            f"--devices names GPU {max(devices)}, but the visible ones are 0 to {count - 1}{among}"
        )
    return {number: listed[number] if number < len(listed) else str(number) for number in devices}
