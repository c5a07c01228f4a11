"""Reading the values of flags. Each function raises a ValueError that says what to write."""

import re

from lttune.core.dtypes import GATHER_DTYPES, GEMM_DTYPES, SHORT_NAMES, dtype_name
from lttune.tuning.workers.devices import ALL, Devices

_UNIT_BYTES = {"": 1, "k": 2**10, "m": 2**20, "g": 2**30}
_UNIT_SECONDS = {"s": 1, "m": 60, "h": 3600}
_DURATION_PART = r"(\d{1,6}(?:\.\d+)?)(s(?:ec(?:ond)?s?)?|m(?:in(?:ute)?s?)?|h(?:r|ours?)?)"
_MAX_BUDGET_S = 30 * 24 * 3600
_MAX_DEVICES, _MAX_SHARDS = 64, 100_000


def byte_count(text: str) -> int:
    match = re.fullmatch(r"(\d{1,12}(?:\.\d+)?) ?(?:([kmg])i?)?(b?)", text.strip().lower())
    if not match:
        raise ValueError(f"{text!r} is not a size such as 32MiB")
    size = float(match[1]) * _UNIT_BYTES[match[2] or ""]
    if not match[2] and not match[3] and 0 < size <= 4096:
        raise ValueError(f"{text} needs a unit: write {text}MiB, or {text}B for bytes")
    return int(size)


def dtype(text: str) -> str:
    if (name := dtype_name(text.strip())) not in (*GEMM_DTYPES, *GATHER_DTYPES):
        raise ValueError(f"{text!r} is not one of int8, {', '.join(SHORT_NAMES)}")
    return name


def seconds(text: str) -> float:
    typed = "".join(text.lower().split())
    if not re.fullmatch(f"(?:{_DURATION_PART})+", typed):
        raise ValueError(f"{text!r} is not a time with a unit, such as 90s, 5m or 1h30m")
    total = sum(float(n) * _UNIT_SECONDS[unit[0]] for n, unit in re.findall(_DURATION_PART, typed))
    if not 0 < total <= _MAX_BUDGET_S:
        raise ValueError(f"{text} must be above zero, and at most 30 days")
    return total


def devices(text: str) -> Devices:
    if text.strip().lower() == ALL:
        return ALL
    words = text.replace(",", " ").split()
    if not words or not all(re.fullmatch("[0-9]{1,4}", word) for word in words):
        raise ValueError(f"{text!r} is neither `all` nor a list of GPUs such as 0,1")
    # Two workers on one GPU would spoil each other's timings.
    if len(numbers := sorted(set(map(int, words)))) > _MAX_DEVICES:
        raise ValueError(f"{len(numbers)} GPUs are over the limit of {_MAX_DEVICES}")
    return numbers


def shard(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"\s*(\d{1,9})\s*/\s*(\d{1,9})\s*", text)):
        raise ValueError(f"{text!r} is not a shard's number and their count, such as 2/8")
    number, count = int(match[1]), int(match[2])
    if not 1 <= count <= _MAX_SHARDS:
        raise ValueError(f"the count of shards must be from 1 to {_MAX_SHARDS}")
    if not 1 <= number <= count:
        raise ValueError(f"shards run from 1/{count} to {count}/{count} (Slurm: --array=1-{count})")
    return number, count
