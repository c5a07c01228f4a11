"""The comparison of two caches, as text."""

from collections.abc import Iterator, Sequence

from lttune.cache.comparison import Comparison, Pair
from lttune.cache.entry import Entry
from lttune.report.groups import Group, grouped
from lttune.report.points import Point
from lttune.report.spread import Spread
from lttune.report.text import aligned, counted


def _shape(entry: Entry) -> tuple[str, ...]:
    return str(entry.m), str(entry.k), str(entry.n)


def _time(entry: Entry) -> str:
    return f"{time_us:.1f}" if (time_us := Point.of(entry).tuned_us) else "-"


def _plan_change(pair: Pair) -> str:
    old, new = pair.a.plan, pair.b.plan
    if old == new:
        return "same"
    if str(old) != str(new):
        return f"{old} -> {new}"
    # A plan's name leaves out its minor settings, and here only those changed.
    changes = (
        f"{name} {old.settings.get(name, '-')} -> {new.settings.get(name, '-')}"
        for name in old.settings | new.settings
        if old.settings.get(name) != new.settings.get(name)
    )
    return f"{old} ({', '.join(changes)})"


def _pair_cells(pair: Pair) -> tuple[str, ...]:
    ratio = f"{pair.ratio:.3f}" if pair.ratio else "-"
    return *_shape(pair.a), _time(pair.a), _time(pair.b), ratio, _plan_change(pair)


def _summary(pairs: Sequence[Pair]) -> str:
    changed = sum(pair.plan_changed for pair in pairs)
    text = f"{counted(len(pairs), 'row')} in both, {counted(changed, 'plan')} changed"
    if ratio := Spread.of(pair.ratio for pair in pairs):
        text += (
            f"; B takes {ratio.geomean:.3f} of A's time "
            f"(geomean; from {ratio.min:.3f} to {ratio.max:.3f})"
        )
    return text


def grouped_pairs(comparison: Comparison) -> dict[Group, list[Pair]]:
    pair_of = {pair.a.key: pair for pair in comparison.pairs}
    groups = grouped(pair.a for pair in comparison.pairs)
    return {group: [pair_of[entry.key] for entry in entries] for group, entries in groups.items()}


def title(group: Group, pairs: Sequence[Pair]) -> str:
    other = pairs[0].b.origin.machine
    return str(group) if other == group.machine else f"{group} (A) and {other} (B)"


def lines(comparison: Comparison) -> Iterator[str]:
    """Rows with the same plan and time are counted, but not listed."""
    for group, pairs in grouped_pairs(comparison).items():
        yield title(group, pairs)
        if rows := [_pair_cells(pair) for pair in pairs if pair.differs]:
            yield from aligned(("M", "K", "N", "A us", "B us", "B/A", "plan"), rows)
        yield from (_summary(pairs), "")
    for side, alone in ("A", comparison.only_a), ("B", comparison.only_b):
        for group, entries in grouped(alone).items():
            yield f"Only in {side}: {group}"
            rows = [(*_shape(entry), _time(entry), str(entry.plan)) for entry in entries]
            yield from aligned(("M", "K", "N", "us", "plan"), rows)
            yield ""
    yield (
        f"In all: {len(comparison.only_a)} only in A, {len(comparison.only_b)} only in B, "
        f"{_summary(comparison.pairs)}"
    )
