"""The cache's columns: how an entry becomes cells, and cells an entry."""

import re
from collections.abc import Callable, Mapping, Sequence
from datetime import UTC, datetime
from enum import StrEnum
from functools import cache, partial
from operator import itemgetter
from typing import TypeVar

from lttune.cache.entry import Entry, Origin, Role, Settings, Source
from lttune.core.plan import KernelPlan, LtPlan, Plan, RawAlgorithm
from lttune.core.problem import Problem
from lttune.core.table import real_number, unescaped, whole_number

FORMAT = 1

# Column to LtPlan field.
LT_COLUMNS = {
    "algoId": "algo_id",
    "swizzle": "swizzle",
    "customOption": "custom_option",
    "tile": "tile",
    "splitK_val": "split_k",
    "reductionScheme": "reduction",
    "stages": "stages",
    "clusterShape": "cluster_shape",
    "innerShape": "inner_shape",
}
PADDLE_COLUMNS = ("M", "K", "N", *list(LT_COLUMNS)[:7], "workspaceSize", "time")
# `format` is last, so that a row whose writing was cut short lacks it.
COLUMNS = (
    *PADDLE_COLUMNS,
    *("op", "dtype", "outDtype", "variant", "gpu", "cublasLt", "role"),
    *("clusterShape", "innerShape", "kernel", "params"),
    *("source", "tunedAt", "workspaceLimit", "weights", "search", "defaultTime", "noise"),
    *("checkedFor", "format"),
)

Cell = str | int | float | None
_Choice = TypeVar("_Choice", bound=StrEnum)


class _Weights(StrEnum):
    COLD = "cold"
    WARM = "warm"


class _Search(StrEnum):
    ADAPTIVE = "adaptive"
    EXHAUSTIVE = "exhaustive"


def timestamp(moment: datetime) -> str:
    in_utc = moment.astimezone(UTC) if moment.tzinfo else moment
    return in_utc.replace(tzinfo=None).isoformat(timespec="microseconds") + "Z"


def _raw_text(raw: RawAlgorithm) -> str:
    """It stands in `params`, which a cuBLASLt row has no other use for."""
    return f"cudart={raw.cudart} words={':'.join(f'{word:x}' for word in raw.words)}"


def _raw(cell: str) -> RawAlgorithm | None:
    """Other text there is ignored."""
    pattern = r"cudart=([0-9]{1,9})\s+words=((?:[0-9a-f]{1,16}:){7}[0-9a-f]{1,16})"
    if not (match := re.fullmatch(pattern, cell.strip().lower())):
        return None
    return RawAlgorithm(int(match[1]), tuple(int(word, 16) for word in match[2].split(":")))


def to_cells(entry: Entry) -> dict[str, Cell]:
    """Every column's value, in the file's order; None where it does not apply."""
    problem, plan, origin = entry.problem, entry.plan, entry.origin
    cells: dict[str, Cell] = dict.fromkeys(COLUMNS)
    cells.update(M=problem.m, K=problem.k, N=problem.n, op=problem.op, dtype=problem.dtype)
    cells.update(outDtype=problem.out_dtype, variant=problem.variant or None, role=entry.role)
    cells.update(workspaceSize=entry.workspace_bytes, time=entry.time_ms, format=FORMAT)
    cells.update(gpu=origin.gpu or None, cublasLt=origin.cublaslt or None, source=origin.source)
    cells.update(tunedAt=entry.tuned_at or None, checkedFor=entry.checked_for or None)
    cells.update(defaultTime=entry.default_time_ms, noise=entry.noise)
    if isinstance(plan, LtPlan):
        cells.update({column: getattr(plan, field) for column, field in LT_COLUMNS.items()})
        cells["params"] = entry.raw and _raw_text(entry.raw)
    else:
        cells.update(kernel=plan.kernel, params=plan.params_text)
    if settings := origin.settings:
        cells["workspaceLimit"] = settings.workspace_limit_bytes
        cells["weights"] = _Weights.WARM if settings.warm else _Weights.COLD
        cells["search"] = _Search.EXHAUSTIVE if settings.exhaustive else _Search.ADAPTIVE
    return cells | dict(entry.extra)


def _text(cell: str) -> str:
    return unescaped(cell.strip())


def _choice(column: str, choices: type[_Choice], cell: str, default: _Choice) -> _Choice:
    try:
        return choices(cell.strip().lower() or default)
    except ValueError:
        raise ValueError(f"{column} is {cell!r}, not one of {', '.join(choices)}") from None


def _counted(column: str, cell: str, lowest: int, bits: int) -> int:
    value = whole_number(column, cell)
    if not lowest <= value < 2**bits:
        raise ValueError(f"{column} is {value}, outside {lowest} to {2**bits - 1}")
    return value


def _plan(cells: Sequence[str]) -> Plan:
    kernel, params, *attributes = (cell.strip() for cell in cells)
    if kernel:
        return KernelPlan.parse(kernel, " ".join(params.split()))
    values = {}
    for (column, field), cell in zip(LT_COLUMNS.items(), attributes, strict=True):
        if column in PADDLE_COLUMNS:
            values[field] = _counted(column, cell, -1 if field == "split_k" else 0, bits=31)
        else:
            values[field] = _counted(column, cell or "0", 0, bits=16)
    return LtPlan(**values)


def _origin(cells: Sequence[str]) -> tuple[Origin, Role]:
    version, source, gpu, cublaslt, role, limit, weights, search = map(_text, cells)
    if version and whole_number("format", version) != FORMAT:
        raise ValueError(f"format is {version}, but this lttune reads {FORMAT}; upgrade lttune")
    settings = None
    if limit:
        settings = Settings(
            _counted("workspaceLimit", limit, 0, bits=63),
            _choice("weights", _Weights, weights, _Weights.COLD) is _Weights.WARM,
            _choice("search", _Search, search, _Search.ADAPTIVE) is _Search.EXHAUSTIVE,
        )
    origin = Origin(_choice("source", Source, source, Source.IMPORTED), gpu, cublaslt, settings)
    return origin, _choice("role", Role, role, Role.PADDLE)


def _operation(cells: Sequence[str]) -> tuple[str, str, str, str]:
    op, dtype, out_dtype, variant = (_text(cell).lower() for cell in cells)
    return op or "gemm", dtype or "int8", out_dtype or "int32", variant


def _workspace(cell: str) -> int:
    return _counted("workspaceSize", cell.strip() or "0", 0, bits=63)


def _noise(cell: str) -> float | None:
    return real_number("noise", cell) if cell.strip() else None


def _tuned_at(cell: str) -> str:
    try:
        moment = datetime.fromisoformat(cell.strip())
        already_canonical = len(cell) == 27 and cell[10] == "T" and cell[19::7] == ".Z"
        return cell if already_canonical else timestamp(moment)
    except (ValueError, OverflowError):
        if not cell.strip():
            return ""
        raise ValueError(f"tunedAt is {cell!r}, not a time such as 2026-01-31T12:00:00Z") from None


def entry_parser(
    positions: Mapping[str, int], extra: Mapping[str, int]
) -> Callable[[Sequence[str]], Entry]:
    """Make the function that reads a row, which ends with an empty cell for absent columns.

    Most cells repeat from row to row, so each distinct group of them is parsed once.
    """

    def cells(*columns: str) -> Callable[[Sequence[str]], tuple[str, ...]]:
        return itemgetter(*(positions.get(column, -1) for column in columns))

    plan_cells = cells("kernel", "params", *LT_COLUMNS)
    operation_cells = cells("op", "dtype", "outDtype", "variant")
    origin_cells = cells(
        "format", "source", "gpu", "cublasLt", "role", "workspaceLimit", "weights", "search"
    )
    own_cells = cells(
        "M", "K", "N", "workspaceSize", "time", "tunedAt", "defaultTime", "noise", "checkedFor"
    )
    plan_of, origin_of, operation_of = cache(_plan), cache(_origin), cache(_operation)
    m_of, k_of, n_of = (cache(partial(_counted, column, lowest=1, bits=31)) for column in "MKN")
    workspace_of, noise_of, text_of = cache(_workspace), cache(_noise), cache(_text)
    raw_of, params_at = cache(_raw), positions.get("params", -1)

    def parse(row: Sequence[str]) -> Entry:
        origin, role = origin_of(origin_cells(row))
        op, dtype, out_dtype, variant = operation_of(operation_cells(row))
        m, k, n, workspace, time, tuned_at, default_time, noise, checked_for = own_cells(row)
        return Entry(
            Problem(m_of(m), k_of(k), n_of(n), op, dtype, out_dtype, variant),
            plan_of(plan_cells(row)),
            real_number("time", time),
            workspace_of(workspace),
            role,
            origin,
            _tuned_at(tuned_at),
            real_number("defaultTime", default_time) if default_time.strip() else None,
            noise_of(noise),
            text_of(checked_for),
            tuple([(name, unescaped(row[at])) for name, at in extra.items()]) if extra else (),
            raw_of(row[params_at]),
        )

    return parse
