"""The findings as one screen of text."""

import json
from collections.abc import Iterator, Sequence

from lttune.check.findings import FLOAT, FP8_BLOCKS, FP8_ROWS, INT8, Findings
from lttune.report.text import aligned, counted

_LABELS = {
    FLOAT: "float32",
    INT8: "lttune int8",
    FP8_BLOCKS: "fp8, block scales",
    FP8_ROWS: "fp8, row scales",
}


def screen(found: Findings) -> str:
    parts = _heading(found), _accuracy(found), _costs(found), _speed(found), found.notes
    return "\n\n".join(filter(None, map("\n".join, parts)))


def _heading(found: Findings) -> Iterator[str]:
    layers = counted(found.int8_layers, "layer") + ", not rotated," * (not found.rotate)
    yield f"{found.model}: {layers} in int8, {found.int8_share:.0%} of the weights"
    judged = f", judged at {found.judged_tokens:,} masked ones" * found.is_masked
    yield f"On the first {found.tokens:,} tokens of {found.text}{judged}"


def _table(heading: Sequence[str], rows: Sequence[Sequence[str]]) -> Iterator[str]:
    return (line.rstrip() for line in aligned([*heading, ""], [[*row, ""] for row in rows]))


def _accuracy(found: Findings) -> Iterator[str]:
    width = max(map(len, _LABELS.values()))
    rows = [
        [
            _LABELS[name].ljust(width),
            f"{a.kl:.5f}",
            f"{a.perplexity:.2f}",
            f"{a.same_top_token:.1%}",
        ]
        for name, a in found.accuracy.items()
    ]
    yield from _table(["", "KL divergence", "perplexity", "same top token"], rows)
    ours, theirs = found.accuracy[INT8].kl, found.accuracy[FP8_BLOCKS].kl
    if theirs:
        verdict = f"int8 is {'more' if ours < theirs else 'less'} accurate"
        yield f"{verdict} than fp8 with block scales: it has {ours / theirs:.2f} times the KL."


def _costs(found: Findings) -> Iterator[str]:
    if named := found.costs[: len(found.suggested_skip) - len(found.skip)]:
        yield "The layers that cost most, with their estimated share of int8's KL:"
        yield from (f"{cost.share:5.0%}  {cost.layer}" for cost in named)
        yield f"To keep them in float: skip={json.dumps(found.suggested_skip)}"


def _speed(found: Findings) -> Iterator[str]:
    if not found.speed:
        return
    yield f"Microseconds for all the int8 layers of one forward pass ({found.gpu}):"
    rows = [
        [
            str(t.m),
            *(f"{us:,.0f}" if us else "-" for us in (t.bf16_us, t.fp8_us, t.int8_us)),
            *(f"{us / t.int8_us:.2f}x" if us else "-" for us in (t.bf16_us, t.fp8_us)),
        ]
        for t in found.speed
    ]
    yield from _table(["M", "bf16", "fp8", "lttune int8", "against bf16", "against fp8"], rows)
