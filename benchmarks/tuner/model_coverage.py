"""For how many of transformers' causal language models does `--model` give the right shapes?

    python -m benchmarks.tuner.model_coverage [MODEL_TYPE ...]

Needs no GPU and no network. Fails if a model gets a wrong shape without a warning, or if fewer
than 95% are right. tests/workloads/models/forward_pass.py says how the truth is found.
"""

import sys
from collections import Counter

from tests.workloads.models.coverage import MODEL_TYPES, Verdict, judge

TARGET = 0.95


def main():
    verdicts = Counter()
    for model_type in sys.argv[1:] or MODEL_TYPES:
        verdict, detail = judge(model_type)
        verdicts[verdict] += 1
        if verdict is not Verdict.RIGHT:
            print(f"{model_type}: {verdict.value}: {detail:.400}", flush=True)
    for verdict in Verdict:
        print(f"{verdicts[verdict]:4} {verdict.value}")
    checked = verdicts.total() - verdicts[Verdict.UNCHECKED]
    share = verdicts[Verdict.RIGHT] / max(1, checked)
    print(f"{share:.1%} of the {checked} checked model types are right; the target is {TARGET:.0%}")
    sys.exit(bool(verdicts[Verdict.WRONG]) or share < TARGET)


if __name__ == "__main__":
    main()
