"""The README and docs/, and the examples in them."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
PAGES = {str(p.relative_to(ROOT)): p for p in [ROOT / "README.md", *ROOT.glob("docs/*/*.md")]}


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGES[page].read_text(), re.M | re.S)


def programs(page):
    """A block that imports nothing goes on from the one before it."""
    found = []
    for block in blocks(page, "python"):
        found.append(block if block.startswith("import") else found.pop() + block)
    return found


PROGRAMS = {f"{page} {n}": text for page in sorted(PAGES) for n, text in enumerate(programs(page))}
