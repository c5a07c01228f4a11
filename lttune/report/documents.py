"""What `show`, `diff` and `verify` print with `--json`. Scripts rely on these names.

Each is made from the same objects as the command's text. None is a value that is not known.
"""

from collections.abc import Iterable, Sequence
from typing import Any

from lttune.cache.comparison import Comparison, Pair
from lttune.cache.entry import Entry, Origin
from lttune.report import differences
from lttune.report.points import Point
from lttune.report.spread import Spread
from lttune.report.tables import Table
from lttune.tuning.verification import Finding, UntunedLayer, Verification

Document = dict[str, Any]

# Fields of a point.
_FIGURES = "default_us", "noise", "speedup", "speedup_over_cublaslt", "tops", "percent_of_limit"


def _machine(origin: Origin) -> Document:
    return {"gpu": origin.gpu or None, "cublaslt": origin.cublaslt or None}


def _row(entry: Entry) -> Document:
    return {
        **entry.problem._asdict(),
        **_machine(entry.origin),
        "source": entry.origin.source,
        "role": entry.role,
        "plan": str(entry.plan),
        "plan_settings": entry.plan.settings,
        "tuned_us": Point.of(entry).tuned_us,
    }


def _table(table: Table) -> Document:
    return {
        "title": table.title,
        "role": table.group.role,
        "speedup": Spread.of(point.speedup for point in table.points),
        "rows": [
            _row(point.entry) | {field: getattr(point, field) for field in _FIGURES}
            for point in table.points
        ],
    }


def of_tables(tables: Iterable[Table]) -> Document:
    return {"tables": list(map(_table, tables))}


def _totals(pairs: Sequence[Pair]) -> Document:
    return {
        "rows_in_both": len(pairs),
        "plans_changed": sum(pair.plan_changed for pair in pairs),
        "b_over_a": Spread.of(pair.ratio for pair in pairs),
    }


def _change(pair: Pair) -> Document:
    a, b = map(_row, pair)
    return {"a": a, "b": b, "plan_changed": pair.plan_changed, "b_over_a": pair.ratio}


def of_comparison(comparison: Comparison) -> Document:
    return {
        **_totals(comparison.pairs),
        "tables": [
            {
                "title": differences.title(group, pairs),
                **_totals(pairs),
                "changes": [_change(pair) for pair in pairs if pair.differs],
            }
            for group, pairs in differences.grouped_pairs(comparison).items()
        ],
        "only_a": list(map(_row, comparison.only_a)),
        "only_b": list(map(_row, comparison.only_b)),
    }


def of_verification(
    check: Verification,
    findings: Sequence[Finding],
    untuned: Sequence[UntunedLayer],
    command: str | None,
) -> Document:
    return {
        "ok": not findings and not untuned,
        **_machine(check.here),
        "rows_checked": len(check.rows),
        "failures": [
            {"verdict": found.verdict, "detail": found.detail, "row": _row(found.entry)}
            for found in findings
        ],
        "missing_layers": [
            {"names": names, "k": x.k, "n": x.n, "dtype": x.dtype, "variant": x.variant}
            for x, names in untuned
        ],
        "tune_command": command,
    }
