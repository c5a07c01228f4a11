"""A real recording of an H100, and made-up ones whose winners are known."""

import csv
from pathlib import Path

from lttune.core.plan import LtPlan
from lttune.tuning.backends.trials import PLAN_COLUMNS

H100 = Path(__file__).parents[1] / "data" / "h100-trials.csv.gz"
H100_SHAPES = [(m, 1024, 2048) for m in (1, 64, 512)]

SHAPE = 64, 512, 256
DEFAULT, FAST, FASTEST = LtPlan(7, tile=15), LtPlan(7, tile=17), LtPlan(7, tile=20)


def trial(plan, us, shape=SHAPE, **cells):
    """A row of a trials file. DEFAULT is the heuristic's pick."""
    return {
        "dtype": "int8",
        **dict(zip("MKN", shape, strict=True)),
        **{column: getattr(plan, field) for column, field in PLAN_COLUMNS.items()},
        "workspace": 0,
        "waves": 1,
        "heuristicRank": 0 if plan == DEFAULT else -1,
        "us": us,
        **cells,
    }


def write_trials(path, rows, **dialect):
    columns = dict.fromkeys(column for row in rows for column in row)
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, columns, **dialect)
        writer.writeheader()
        writer.writerows(rows)
    return path


def read_rows(path):
    return list(csv.DictReader(path.read_text(encoding="utf-8").splitlines()))


def write_ladder(path, ms, gpu="", n=256):
    """One layer at many M, where the winner changes with M but not with the search's history."""
    rows = [
        trial(plan, 10 + (m + place) % 3, (m, 512, n), gpu=gpu)
        for m in ms
        for place, plan in enumerate((DEFAULT, FAST, FASTEST))
    ]
    return write_trials(Path(path).absolute(), rows)


def timeless_rows(path):
    return [{**row, "tunedAt": ""} for row in read_rows(Path(path))]
