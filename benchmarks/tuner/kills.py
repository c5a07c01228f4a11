"""Kill a sweep 100 times at random, and count the finished rows that are lost. Needs no GPU.

python -m benchmarks.tuner.kills
"""

import random
import signal
import tempfile
from collections import Counter
from pathlib import Path

from tests.tuning.kills import kill_once, saved_ms, start_tune
from tests.tuning.recordings import timeless_rows, write_ladder

KILLS, MS = 100, range(1, 2001)
SIGNALS = signal.SIGKILL, signal.SIGKILL, signal.SIGTERM, signal.SIGINT


def main():
    rng, finished, lost, sent = random.Random(0), set(), set(), Counter()
    with tempfile.TemporaryDirectory() as name:
        cache, calm = Path(name, "cache.csv"), Path(name, "undisturbed.csv")
        replay = "--replay", write_ladder(Path(name, "recording.csv"), MS)
        for _ in range(KILLS):
            kill_signal, workers = rng.choice(SIGNALS), rng.choice([[], ["--devices=0,1"]])
            finished |= kill_once(rng, kill_signal, cache, *replay, *workers)[0]
            lost |= finished - (saved := saved_ms(cache))
            finished |= saved
            sent[kill_signal.name] += 1
        for path in (cache, calm):
            start_tune(*replay, "-o", path).communicate()
        same = timeless_rows(cache) == timeless_rows(calm)
    print(f"{dict(sent)}: {len(lost)} of {len(finished)} finished shapes lost")
    print(f"the resumed cache {'equals' if same else 'DIFFERS FROM'} an undisturbed sweep's")
    raise SystemExit(bool(lost) or not same)


if __name__ == "__main__":
    main()
