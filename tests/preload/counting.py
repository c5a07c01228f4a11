"""For a program under `lttune run`: what became of the calls in a block."""

import ctypes
import os
import re
from collections import Counter
from contextlib import contextmanager


def counts_in(report):
    """Calls by their reason, or under `swapped`."""
    counts = Counter(swapped=int(re.search(r"lttune: swapped (\d+)", report)[1]))
    counts.update({why: int(n) for n, why in re.findall(r"(\d+) not swapped: (.*)", report)})
    return +counts


def _counts_so_far():
    report = ctypes.CDLL(None).lttune_report
    report.restype = ctypes.c_char_p
    return counts_in(report(os.environb[b"LTTUNE_RUN_TALLY"]).decode())


@contextmanager
def counted():
    before, counts = _counts_so_far(), {}
    yield counts
    counts.update(_counts_so_far() - before)
